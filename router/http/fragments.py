"""JSON as a list of byte strings, so that a large reply is never encoded or copied in one go."""

from collections.abc import Iterable

import msgspec

Fragments = list[bytes | bytearray]

_HOLE = b"\0"  # JSON escapes this byte, so it appears nowhere else.
_RUN_BYTES = 2**16  # A run may be copied as it grows, so it stays short.


class Encoded:
    """A JSON value that is already in fragments."""

    def __init__(self, fragments: Fragments) -> None:
        self.fragments = fragments


def add_items(runs: list[bytearray], items: list[object]) -> int:
    """Append to an array whose items are encoded in runs. The result is the bytes added."""
    if not items:
        return 0
    encoded = msgspec.json.encode(items)[1:-1]
    if runs and len(runs[-1]) < _RUN_BYTES:
        runs[-1] += b"," + encoded
    else:
        runs.append(bytearray(encoded))
    return len(encoded) + 1


def array_of(parts: Iterable[Fragments]) -> Encoded:
    """Each part is one item, or several with commas between them."""
    fragments: Fragments = []
    for part in parts:
        fragments += [b",", *part]
    return Encoded([b"[", *fragments[1:], b"]"])


def encode(value: object) -> Fragments:
    """`value` may have `Encoded` values anywhere in it. Those are not copied."""
    found: list[Encoded] = []

    def leave_hole(encoded: Encoded) -> msgspec.Raw:
        found.append(encoded)
        return msgspec.Raw(_HOLE)

    first, *rest = msgspec.json.encode(value, enc_hook=leave_hole).split(_HOLE)
    fragments: Fragments = [first]
    for encoded, following in zip(found, rest, strict=True):
        fragments += [*encoded.fragments, following]
    return fragments


def size_of(fragments: Fragments) -> int:
    return sum(map(len, fragments))
