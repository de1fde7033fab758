"""Classification, ranking, token labels, answers and masks against transformers."""

import numpy as np
import pytest
import torch
import transformers

import jquant
from jquant.errors import InputError
from jquant.pipelines import Span
from jquant.pipelines.encoders.token_labels import entities
from tests import tiny
from tests.pipelines import checkpoints

LABELS = ("bad", "fair", "good")
TAGS = ("O", "B-X", "I-X")
TEXTS = ["a b", "the cat."]


def outputs(model, *texts):
    return model(**checkpoints.word_tokenizer()(*texts, return_tensors="pt"))


@pytest.mark.parametrize(
    ("problem", "scored"),
    [(None, lambda x: x.softmax(0)), ("multi_label_classification", torch.sigmoid), ("regression", lambda x: x)],
)
def test_labels_of_texts_and_pairs(problem, scored):
    model, folder = checkpoints.bert("BertForSequenceClassification", LABELS)
    classify = jquant.pipeline(tiny.edited(folder, problem_type=problem))
    items = [("a b",), ("dog?", "the cat.")]
    results = classify([items[0][0], items[1]], top_k=3)
    for item, labels in zip(items, results, strict=True):
        scores, order = scored(outputs(model, *item).logits[0]).sort(descending=True)
        assert [label.label for label in labels] == [LABELS[index] for index in order]
        assert [label.score for label in labels] == pytest.approx(scores.tolist(), abs=1e-4)
    assert classify("dog?", TEXTS)[1].label == results[1][0].label


def test_ranking_follows_the_checkpoints_activation():
    model, folder = checkpoints.bert("BertForSequenceClassification")
    logits = torch.cat([outputs(model, "dog?", text).logits[0] for text in TEXTS])
    score = jquant.pipeline(folder)
    assert score("dog?", TEXTS) == pytest.approx(logits.sigmoid().tolist(), abs=1e-4)
    assert [index for index, _ in score.rank("dog?", TEXTS)] == logits.argsort(descending=True).tolist()
    raw = jquant.pipeline(tiny.edited(folder, sbert_ce_default_activation_function="torch.nn.modules.linear.Identity"))
    assert raw([("dog?", text) for text in TEXTS]) == pytest.approx(logits.tolist(), abs=1e-4)
    for arguments, message in [((TEXTS,), "a pair"), ((["a"] * 3, TEXTS), "3 texts"), (("a", "b " * 40), "truncate")]:
        with pytest.raises(InputError, match=message):
            score(*arguments)


def test_each_word_of_a_long_text_is_labelled_in_its_best_window():
    model, folder = checkpoints.bert("BertForTokenClassification", TAGS)
    label = jquant.pipeline(folder)
    words = [first + second for first in "abcde" for second in "vwxyz"]
    spans, empty = label([" ".join(words), " "], group=False)
    assert [span.text for span in spans] == words and empty == []
    # Fifty tokens make windows of 30 that start at 0 and 23, and meet at 26.
    ids = label.tokenizer.encode(" ".join(words))
    first, second = (model(torch.tensor([[ids[0], *part, ids[-1]]])).logits[0] for part in (ids[1:31], ids[24:-1]))
    scores, tags = torch.cat([first[1:27], second[4:-1]])[::2].softmax(1).max(1)
    assert [span.label for span in spans] == [TAGS[tag] for tag in tags]
    assert [span.score for span in spans] == pytest.approx(scores.tolist(), abs=1e-4)


def test_tags_join_into_entities():
    tags = ["B-X", "I-X", "B-X", "I-Y", "O", "I-Y", "E-Y", "I-Y", "S-Y", "NOUN", "NOUN"]
    text = " ".join("abcdefghijk")
    words = [Span(text=text[2 * i], start=2 * i, end=2 * i + 1, score=i, label=tag) for i, tag in enumerate(tags)]
    found = [(span.text, span.label, span.score) for span in entities(text, words, joins_bare=False)]
    assert found[:4] == [("a b", "X", 0.5), ("c", "X", 2), ("d", "Y", 3), ("f g", "Y", 5.5)]
    assert found[4:] == [("h", "Y", 7), ("i", "Y", 8), ("j", "NOUN", 9), ("k", "NOUN", 10)]


@pytest.mark.parametrize(("labels", "expected"), [(("X", "X", "O"), ["a b"]), (("X", "X", "X"), ["a", "b"])])
def test_bare_labels_join_only_if_words_can_be_outside(labels, expected):
    def favour_the_first(tensors):
        tensors["classifier.bias"] = np.array([99, 0, 0], np.float32)

    folder = checkpoints.bert("BertForTokenClassification", TAGS)[1]
    label = jquant.pipeline(tiny.edited(folder, tensors=favour_the_first, id2label=dict(enumerate(labels))))
    assert [span.text for span in label("a b")] == expected


def test_words_part_at_closing_punctuation_and_in_unspaced_scripts():
    pieces = [(piece, -1.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "▁", *"ab.-東京", "<mask>")]
    folder = checkpoints.bert("BertForTokenClassification", TAGS)[1]
    label = jquant.pipeline(folder, tokenizer=transformers.XLMRobertaTokenizer(pieces))
    document = label.document("a-b ab. 東京")
    words = [document.span(start, document.word(start)[-1], 0).text for start in document.word_starts]
    assert words == ["a-b", "ab", ".", "東", "京"]


def test_the_answer_is_the_best_span_of_any_window():
    model, folder = checkpoints.bert("BertForQuestionAnswering", ("a", "b"))
    answer, letters = jquant.pipeline(folder), list("thequickbrownfoxjumpsoveralazydogandcats")
    candidates = []
    # The question and the special tokens leave 27 positions.
    for start in (0, 21):
        window = letters[start : start + 27]
        output = outputs(model, "q?", " ".join(window))
        starts, ends = output.start_logits[0, 4:-1], output.end_logits[0, 4:-1]
        spans = [(i, j) for i in range(len(window)) for j in range(i, min(i + 3, len(window)))]
        candidates += [(float(starts[i] + ends[j]), 2 * (start + i), 2 * (start + j) + 1) for i, j in spans]
    found = answer("q?", " ".join(letters), max_answer_tokens=3)
    assert (found.start, found.end) == max(candidates)[1:]
    assert found.text == " ".join(letters)[found.start : found.end] and 0 < found.score < 1
    with pytest.raises(InputError, match="question takes"):
        answer("q " * 30, "a b")
    with pytest.raises(InputError, match="needs both"):
        answer("q?", " ")


def test_every_mask_gets_its_candidates():
    model, folder = checkpoints.bert("BertForMaskedLM")
    fill = jquant.pipeline(folder)
    scores, tokens = outputs(model, "[MASK] a [MASK]").logits[0, [1, 3]].softmax(1).topk(4)
    masks = fill("[MASK] a [MASK]", top_k=4)
    assert [[candidate.token for candidate in mask] for mask in masks] == tokens.tolist()
    np.testing.assert_allclose([[candidate.score for candidate in mask] for mask in masks], scores, atol=1e-4)
    with pytest.raises(InputError, match=r"Text 2 has no \[MASK\]"):
        fill(["[MASK]", "a"])
