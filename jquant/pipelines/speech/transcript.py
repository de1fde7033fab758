"""What was said and when, in seconds from the start, and its file formats."""

import dataclasses
import html
import json
import re
from collections.abc import Callable, Iterator

_CONTROLS_AND_SPACES = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
# SRT has no escapes. A word joiner shows as nothing, and keeps players from seeing a tag, a style or a time line.
_SRT_MARKUP = re.compile(r"<(?=\s*[/!a-zA-Z])|[{\\]|&(?=#?\w+;)|--(?=>)")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Word:
    text: str
    start: float
    end: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Segment:
    """`text` begins with a space where the language puts one between it and the last segment."""

    text: str
    start: float
    end: float
    words: tuple[Word, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Transcript:
    """`language` is the code of the spoken language, if the model knows languages."""

    segments: tuple[Segment, ...]
    language: str | None
    duration: float

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def to_text(self) -> str:
        return f"{_one_line(self.text)}\n"

    def to_json(self) -> str:
        return json.dumps({"text": self.text} | dataclasses.asdict(self)) + "\n"

    def to_srt(self) -> str:
        cues = self._cues(",", lambda text: _SRT_MARKUP.sub("\\g<0>\u2060", text))
        return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))

    def to_vtt(self) -> str:
        return "WEBVTT\n\n" + "".join(self._cues(".", lambda text: html.escape(text, quote=False)))

    def _cues(self, point: str, escape: Callable[[str], str]) -> Iterator[str]:
        for segment in self.segments:
            if line := _one_line(segment.text):
                # A cue must end after it starts.
                start, end = round(segment.start * 1000), round(segment.end * 1000)
                yield f"{_clock(start, point)} --> {_clock(max(end, start + 1), point)}\n{escape(line)}\n\n"


def _one_line(text: str) -> str:
    return _CONTROLS_AND_SPACES.sub(" ", text).strip()


def _clock(milliseconds: int, point: str) -> str:
    seconds = milliseconds // 1000
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds % 1000:03}"
