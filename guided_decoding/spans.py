"""Tracks whether a reply is in its thinking, in a tool call, or in its text."""

from guided_decoding import harmony
from relay_protocol.guidance import ThinkingParams, ToolCallTags

_CHANNEL = harmony.CHANNEL.encode()


class ThinkingSpan:
    """Workers and the router both track thinking with this class, so they agree on every token."""

    def __init__(self, tags: ThinkingParams | None) -> None:
        self.tags = tags or ThinkingParams(-1, -1)
        self.is_open = self.tags.begun
        self.may_open = tags is not None and not self.is_open

    @property
    def reopeners(self) -> tuple[int, ...]:
        """The tokens that would now lead to more thinking, in a model that can think twice."""
        return ()

    def add(self, token: int, token_bytes: bytes) -> bool:
        """Add a token, and return whether it is part of the thinking. Both tags count as part."""
        if self.is_open:
            is_part = token not in self.tags.interrupters
            self.is_open = is_part and token != self.tags.closer
            return is_part
        self.is_open = self.may_open and token == self.tags.opener
        self.may_open &= token_bytes.isspace()
        return self.is_open


class AnalysisSpan(ThinkingSpan):
    """Tracks gpt-oss's analysis messages. Their headers and tags count as part of the answer."""

    def __init__(self, tags: ThinkingParams) -> None:
        super().__init__(tags)
        self.may_open = False  # A grammar has the header in it, so it needs no exception for that.
        self._header = b""
        self._in_message = tags.begun

    @property
    def reopeners(self) -> tuple[int, ...]:
        return self.tags.analysis_starts if self._header.endswith(_CHANNEL) else ()

    def add(self, token: int, token_bytes: bytes) -> bool:
        tags = self.tags
        if self.is_open and token != tags.closer and token not in tags.interrupters:
            return True
        self.is_open = False
        if token in (tags.opener, tags.closer):
            header = harmony.HarmonyHeader.parse(self._header.decode(errors="replace"))
            self.is_open, self._header = token == tags.opener and header.is_thinking, b""
            self._in_message = token == tags.opener
        elif not self._in_message or token in tags.interrupters:
            self._in_message = False
            self._header = (self._header + token_bytes)[-harmony.MAX_HEADER :]
        return False


def thinking_span(tags: ThinkingParams | None) -> ThinkingSpan:
    return AnalysisSpan(tags) if tags and tags.harmony else ThinkingSpan(tags)


class ToolCallSpan:
    """Tracks whether the answer is inside a tool call. It is given no thinking tokens."""

    def __init__(self, tags: ToolCallTags | None) -> None:
        self._tags = tags
        self._tail = b""  # long enough for a tag that spans tokens
        self.is_open = False

    def add(self, token_bytes: bytes) -> None:
        if (tags := self._tags) is None:
            return
        text = (self._tail + token_bytes).lstrip()
        awaited = (tag.encode() for tag in ([tags.closer] if self.is_open else tags.openers) if tag)
        if tags.bare and not self._tail and text.startswith(b"{"):
            self.is_open = True
        elif found := next((tag for tag in awaited if tag in text), None):
            self.is_open, text = not self.is_open, text.partition(found)[2]
        self._tail = text[-len("".join(tags.openers) + tags.closer) :]
