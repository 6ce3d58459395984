"""The latest prompts, which stand for those that will come next."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

_KEPT, _REFRESH = 256, 16  # prompts
_SHORT_SHARE = 0.1


class RecentPrompt(NamedTuple):
    at: float
    length: int
    new: int  # tokens that had to be computed
    remote_seconds: float  # of a prefill worker's time, or 0


class RecentPrompts:
    def __init__(self) -> None:
        self._prompts = deque[RecentPrompt](maxlen=_KEPT)
        self._until_refresh = _REFRESH
        self.short_length: int | None = None  # A tenth of the prompts are no longer than this.
        self.mean_length, self.remote_share, self.mean_remote_seconds = 0, 0.0, 0.0

    def __len__(self) -> int:
        return len(self._prompts)

    def __iter__(self) -> Iterator[RecentPrompt]:
        return iter(self._prompts)

    def append(self, prompt: RecentPrompt) -> None:
        self._prompts.append(prompt)
        self._until_refresh -= 1
        if not self._until_refresh:
            lengths = sorted(each.length for each in self._prompts)
            self.short_length = lengths[int(_SHORT_SHARE * len(lengths))]
            self.mean_length = sum(lengths) // len(lengths)
            remote = [each.remote_seconds for each in self._prompts if each.remote_seconds]
            self.remote_share = len(remote) / len(lengths)
            self.mean_remote_seconds = sum(remote) / max(1, len(remote))
            self._until_refresh = _REFRESH

    def rate(self, now: float) -> float:
        """Prompts a second."""
        seconds = now - self._prompts[0].at if self._prompts else 0.0
        return len(self._prompts) / seconds if seconds > 0 else 0.0
