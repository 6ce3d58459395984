"""A message as a list of byte strings, so that a large one is never copied in one go."""

Fragments = list[bytes | bytearray]

_RUN_BYTES = 2**16  # A run may be copied as it grows, so it stays short.


def append(runs: list[bytearray], data: bytes | bytearray, separator: bytes = b"") -> None:
    """Add to the last run, after `separator`, or start another run if that one is full."""
    if runs and len(runs[-1]) < _RUN_BYTES:
        runs[-1] += separator + data
    else:
        runs.append(bytearray(data))


def size_of(fragments: Fragments) -> int:
    return sum(map(len, fragments))
