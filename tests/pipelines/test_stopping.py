import itertools

import pytest

from jquant.pipelines.text.stopping import StopFilter


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("one\n\ntwo", ["\n\n"], "one"),
        ("aaab c", ["aab"], "a"),
        ("xabcd", ["abcd", "bc"], "xa"),
        ("xabcd", ["bc", "abc"], "x"),
        ("日本語。終", ["。", "終"], "日本語"),
        ("END", ["END"], ""),
        ("the EN", ["END"], "the EN"),
        ("ENEN ok", ["END"], "ENEN ok"),
        ("abc", [], "abc"),
    ],
)
def test_the_text_ends_before_the_first_stop_however_it_is_cut(text, stops, expected):
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        cut = StopFilter(stops)
        assert cut.add(text[:first]) + cut.add(text[first:second]) + cut.finish(text[second:]) == expected


def test_only_what_may_begin_a_stop_is_held_back():
    cut = StopFilter(["END"])
    assert [cut.add(piece) for piece in ("a E", "N", "E", "x")] == ["a ", "", "EN", "Ex"]


@pytest.mark.parametrize(("text", "expected"), [("User: a", ""), ("Use it", "Use it"), ("Us", "Us"), ("a\nb", "a")])
def test_a_stop_string_may_begin_in_the_prompt_but_not_end_there(text, expected):
    for cut in range(len(text) + 1):
        stops = StopFilter(["\nUser:", "\n"], "Bot:\n")
        assert stops.add(text[:cut]) + stops.finish(text[cut:]) == expected
