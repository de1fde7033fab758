"""Ends a text before its first stop string, however it is cut into pieces."""

from collections.abc import Sequence


class StopFilter:
    """Lets text through, but holds back whatever may turn out to begin a stop string.

    Args:
        prompt: the text before, in which a stop string may begin.
    """

    def __init__(self, stops: Sequence[str], prompt: str = "") -> None:
        self._stops, self._held, self.has_stopped = stops, prompt, False
        # How much of what is held belongs to the prompt.
        self._given = len(prompt)

    def add(self, text: str) -> str:
        if self.has_stopped:
            return ""
        text, given = self._held + text, self._given
        starts = {stop: text.find(stop, max(given + 1 - len(stop), 0)) for stop in self._stops}
        # The one that is complete first counts, since no later text was needed to see it.
        found = [(start + len(stop), start) for stop, start in starts.items() if start >= 0]
        if found:
            self._held, self.has_stopped = "", True
            return text[given : min(found)[1]]
        begun = (size for stop in self._stops for size in range(1, len(stop)) if text.endswith(stop[:size]))
        settled = len(text) - max(begun, default=0)
        self._held, self._given = text[settled:], max(given - settled, 0)
        return text[given:settled]

    def finish(self, text: str) -> str:
        return self.add(text) + self._held[self._given :]
