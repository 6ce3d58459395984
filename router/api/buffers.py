"""Builds a large reply a little at a time, so that no single step copies or encodes all of it."""

from array import array
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from router.memory import MemoryAccount
from router.processing.outputs import OutputDelta
from router.processing.tools.parsers.base import ToolCallDelta

Fragments = list[bytes]  # one message, in parts

_FULL_FRAGMENT_BYTES = 2**16  # A fragment is copied as it grows, so it stays short.
_TOOL_CALL_DELTA_BYTES = 160
_HOLE = b"\0"  # JSON escapes this byte, so it appears nowhere else.


def append(fragments: Fragments, data: bytes, separator: bytes = b"") -> None:
    """Add to the last fragment, after `separator`, or start another fragment if that one is full.

    A `bytearray` would spare the copy, but it takes up to an eighth more memory than its length.
    """
    if fragments and len(fragments[-1]) < _FULL_FRAGMENT_BYTES:
        fragments[-1] += separator + data
    else:
        fragments.append(data)


def size_of(fragments: Fragments) -> int:
    return sum(map(len, fragments))


class JsonArray:
    """An array that is already encoded. Each part is one item, or several with their commas."""

    def __init__(self, parts: Iterable[Fragments]) -> None:
        items = [fragment for part in parts for fragment in (b",", *part)]
        self.fragments = [b"[", *items[1:], b"]"]


def encode_json(value: object) -> Fragments:
    """`value` may have a `JsonArray` anywhere in it, whose fragments are not copied."""
    found: list[JsonArray] = []

    def leave_hole(encoded: JsonArray) -> msgspec.Raw:
        found.append(encoded)
        return msgspec.Raw(_HOLE)

    first, *rest = msgspec.json.encode(value, enc_hook=leave_hole).split(_HOLE)
    fragments: Fragments = [first]
    for encoded, following in zip(found, rest, strict=True):
        fragments += [*encoded.fragments, following]
    return fragments


class ChoiceBuffer:
    """Gathers one choice's deltas in a few bytes a token, where a delta takes over a hundred."""

    def __init__(self, account: MemoryAccount) -> None:
        self.token_ids = array("I")
        self.logprobs: defaultdict[str, Fragments] = defaultdict(list)
        self.size = 0  # The account is charged this much, until the buffer's owner releases it.
        self._account = account
        self._text, self._reasoning = bytearray(), bytearray()
        self._tool_calls: list[ToolCallDelta] = []
        self._extra_bytes = 0  # for the tool calls and the logprobs
        self._last = OutputDelta(0, None, "")

    def add(self, deltas: list[OutputDelta], logprobs: dict[str, bytes], separator: bytes) -> None:
        """`logprobs` has the deltas' logprobs, already encoded, by their field in the reply."""
        for delta in deltas:
            self._text += delta.text.encode()
            if delta.token is not None:
                self.token_ids.append(delta.token)
            if delta.reasoning or delta.tool_calls:
                self._reasoning += delta.reasoning.encode()
                self._tool_calls += delta.tool_calls
                self._extra_bytes += _TOOL_CALL_DELTA_BYTES * len(delta.tool_calls)
        for key, encoded in logprobs.items():
            append(self.logprobs[key], encoded, separator)
            self._extra_bytes += len(encoded) + len(separator)
        self._last = deltas[-1]
        size = len(self._text) + len(self._reasoning) + 4 * len(self.token_ids) + self._extra_bytes
        self._account.add(size - self.size)
        self.size = size

    def merged(self) -> OutputDelta:
        """Return one delta with all the text. It has no token, and so no logprobs."""
        return msgspec.structs.replace(
            self._last,
            token=None,
            logprobs=None,
            text=self._text.decode(),
            reasoning=self._reasoning.decode(),
            tool_calls=tuple(self._tool_calls),
        )


def by_choice(deltas: list[OutputDelta]) -> dict[int, list[OutputDelta]]:
    groups: dict[int, list[OutputDelta]] = {}
    for delta in deltas:
        groups.setdefault(delta.choice, []).append(delta)
    return dict(sorted(groups.items()))
