"""Stop strings, found in text that comes in pieces."""


class StopStrings:
    """Lets text through, holding back any tail that may yet become a stop string."""

    __slots__ = ("_initials", "_longest", "_stops", "held")

    def __init__(self, stops: list[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._longest = max(map(len, stops))
        self.held = ""

    def feed(self, new: str, armed: bool) -> tuple[str, bool]:
        """The text that is now safe to send, and whether a stop string follows it.

        A stop string that is completed while not `armed` is ordinary text.
        """
        text = self.held + new
        if self._initials.isdisjoint(text):
            return text, False
        if armed:
            old = len(self.held)
            starts = [text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops]
            if max(starts) >= 0:
                self.held = ""
                return text[: min(start for start in starts if start >= 0)], True
        safe = self._first_open_match(text)
        self.held = text[safe:]
        return text[:safe], False

    def _first_open_match(self, text: str) -> int:
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            if text[start] in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(text)
