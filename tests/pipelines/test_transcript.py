import html
import json

from jquant.pipelines import Segment, Transcript, Word


def transcript(*segments):
    return Transcript(segments=segments, language="en", duration=4000.0)


def test_formats():
    words = (Word(text="Hi.", start=0.5, end=59.9996),)
    spoken = transcript(
        Segment(text=" Hi.", start=0.5, end=59.9996, words=words),
        Segment(text=" ", start=61, end=62),
        Segment(text=" Größe 3 < 4", start=3725.25, end=3725.25),
    )
    assert spoken.to_text() == "Hi. Größe 3 < 4\n"
    assert (
        spoken.to_srt() == "1\n00:00:00,500 --> 00:01:00,000\nHi.\n\n2\n01:02:05,250 --> 01:02:05,251\nGröße 3 < 4\n\n"
    )
    assert spoken.to_vtt().startswith("WEBVTT\n\n00:00:00.500 --> 00:01:00.000\nHi.\n\n01:02:05.250 --> ")
    assert json.loads(spoken.to_json())["segments"][0]["words"] == [{"text": "Hi.", "start": 0.5, "end": 59.9996}]


def test_spoken_text_never_becomes_markup():
    text = "<b>R&amp;D</b>\n\n2\r\n00:00:01,000 --> 00:00:02,000 {\\an8}\x1b[2J a\\Nb"
    shown = " ".join(text.replace("\x1b", " ").split())
    spoken = transcript(Segment(text=text, start=0, end=1))
    [srt], [vtt] = spoken.to_srt().splitlines()[2:-1], spoken.to_vtt().splitlines()[3:-1]
    assert not any(markup in srt for markup in ("<b", "</", "-->", "{\\", "\\N", "&amp;"))
    assert not any(markup in vtt for markup in "<>")
    assert srt.replace("\u2060", "") == html.unescape(vtt) == spoken.to_text().strip() == shown
    assert json.loads(spoken.to_json())["text"] == text
