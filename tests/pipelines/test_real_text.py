"""Real text models still do their job at int8. Run with -s to see the figures."""

import numpy as np
import pytest
import torch
import transformers

import jquant

pytestmark = pytest.mark.hub

ARTICLE = (
    "The city council of Marlow voted on Tuesday to build a new bridge across the river, ending a debate that had "
    "lasted for eleven years. The bridge will cost 40 million dollars and is expected to open in 2031. It will carry "
    "trams, bicycles and pedestrians, but no cars. Supporters say that it will halve the time needed to reach the "
    "hospital from the eastern districts. Opponents had argued that the money should be spent on schools instead. "
    "Work on the foundations is to begin next spring, once the nesting season of the river's herons is over."
)
SENTENCES = [*ARTICLE.split(". "), "A cat sleeps on the sofa.", "Stocks fell sharply", "¿Dónde está la estación?", "42"]


def int8(name, task=None):
    return jquant.pipeline(name, task, quantize="int8")


def test_pythia_continues_a_pattern():
    prompts = ["Monday, Tuesday, Wednesday, Thursday,", "1, 2, 3, 4, 5, 6, 7,"]
    texts = int8("EleutherAI/pythia-160m")(prompts, max_new_tokens=4)
    print(texts)
    assert texts[0].startswith(" Friday") and texts[1].startswith(" 8, 9")


def test_t5_translates_with_its_prefixes():
    translate = int8("google-t5/t5-small", "translation")
    texts = ["The house is wonderful.", "Thank you very much."]
    assert translate(texts, target_language="de") == ["Das Haus ist wunderbar.", "Vielen Dank."]
    assert translate(texts, target_language="fr")[0] == "La maison est merveilleuse."


def test_flan_t5_follows_instructions():
    texts = int8("google/flan-t5-base")(
        [
            "Translate English to German: The house is wonderful.",
            "Is this review positive or negative? I hated every minute.",
        ]
    )
    print(texts)
    assert texts[0].startswith("Das Haus ist") and texts[1] == "negative"


def test_bart_summarizes():
    summary = int8("facebook/bart-large-cnn", "summarization")(ARTICLE)
    print(summary)
    assert "bridge" in summary and "40 million" in summary and summary.endswith(".")
    assert len(summary) < 0.7 * len(ARTICLE)


@pytest.mark.parametrize(
    ("name", "answer"), [("google-bert/bert-base-uncased", "paris"), ("FacebookAI/xlm-roberta-base", "Paris")]
)
def test_masks_are_filled(name, answer):
    fill = int8(name)
    [[best, *_]] = fill(f"The capital of France is {fill.tokenizer.mask_token}.")
    print(name, best)
    assert best.text == answer


def test_embeddings_stay_close_to_those_of_pytorch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    embed, reference = int8(name), transformers.AutoModel.from_pretrained(name)
    texts = [*SENTENCES, " ".join([ARTICLE] * 3)]
    inputs = embed.tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    with torch.no_grad():
        sums = (reference(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
    cosines = (embed(texts) * torch.nn.functional.normalize(sums).numpy()).sum(1)
    print(f"cosine: mean {cosines.mean():.5f}, least {cosines.min():.5f}")
    assert 0.999 <= cosines.mean() <= 1


def test_reranker_puts_the_answer_first():
    ranked = int8("cross-encoder/ms-marco-MiniLM-L6-v2").rank("How much will the bridge cost?", SENTENCES)
    print(ranked[:3])
    # The checkpoint asks for raw logits.
    assert ranked[0][0] == 1 and ranked[0][1] > 1 and ranked[-1][1] < 0


def test_sentiment():
    classify = int8("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    labels = classify(["A warm and funny film.", "Dull from start to finish.", "Not bad at all!", "I wanted to leave."])
    print(labels)
    assert [label.label for label in labels] == ["POSITIVE", "NEGATIVE", "POSITIVE", "NEGATIVE"]


def test_entities_are_found_far_past_the_models_length():
    sentence = "Ada Lovelace moved from New York to work for Siemens. "
    spans = int8("dslim/bert-base-NER")(sentence * 50)
    print("least entity score", np.min([span.score for span in spans]))
    expected = [("Ada Lovelace", "PER"), ("New York", "LOC"), ("Siemens", "ORG")]
    assert [(span.text, span.label) for span in spans] == expected * 50


def test_answers_are_found_far_past_the_models_length():
    answer = int8("distilbert/distilbert-base-cased-distilled-squad")(
        "When is the bridge expected to open?", "Nothing else happened that week. " * 90 + ARTICLE
    )
    print(answer)
    assert answer.text == "2031"
