"""Ends a text before its first stop string, however it is cut into pieces."""

from collections.abc import Sequence


class StopFilter:
    """Lets text through, but holds back whatever may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held, self.has_stopped = stops, "", False

    def add(self, text: str) -> str:
        if self.has_stopped:
            return ""
        text = self._held + text
        # The one that is complete first counts, since no later text was needed to see it.
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            self._held, self.has_stopped = "", True
            return text[: min(found)[1]]
        begun = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        settled = len(text) - max(begun, default=0)
        self._held = text[settled:]
        return text[:settled]

    def finish(self, text: str) -> str:
        return self.add(text) + self._held
