"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Iterable


class StopStrings:
    """Passes text through, holding back the longest tail that could still grow into a stop string."""

    def __init__(self, stops: Iterable[str], keep_match: bool) -> None:
        self._stops = tuple(stops)
        self._initials = frozenset(stop[0] for stop in self._stops)
        self._keep_match = keep_match
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str, may_stop: bool = True) -> str:
        """Returns the text that is safe to send. Once `matched` is set, that was the last of it.

        Unless `may_stop`, a stop string that this piece completes is ordinary text.
        """
        text, self._held = self._held + piece, ""
        if self._initials.isdisjoint(text):
            return text
        # Of two that start together, the shorter sorts first, and was complete first.
        if may_stop and (matches := [(text.index(stop), stop) for stop in self._stops if stop in text]):
            start, self.matched = min(matches)
            return text[: start + len(self.matched) if self._keep_match else start]
        # A position that fails here is sent, so none is tried in vain twice.
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
