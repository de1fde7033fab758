import numpy as np
import pytest

import jquant
from jquant.errors import InputError
from tests.families import harness
from tests.families.cases import FAMILIES

POOLED, HIDDEN = ["last_hidden_state", "pooler_output"], ["last_hidden_state"]
ENCODER_HEADS = {
    "Model": POOLED,
    "ForSequenceClassification": ["logits"],
    "ForTokenClassification": ["logits"],
    "ForQuestionAnswering": ["start_logits", "end_logits"],
}


def head(family, architecture, fields, *, slow=True, **switch):
    case = FAMILIES[family].with_head(architecture).switched(**switch)
    return pytest.param(case, fields, id=architecture, marks=[pytest.mark.slow] * slow)


HEADS = [
    *(head("bert", f"Bert{kind}", fields, slow=False) for kind, fields in ENCODER_HEADS.items()),
    *(head("roberta", f"Roberta{kind}", fields) for kind, fields in ENCODER_HEADS.items()),
    *(
        head("distilbert", f"DistilBert{kind}", HIDDEN if kind == "Model" else fields)
        for kind, fields in ENCODER_HEADS.items()
    ),
    head("llama", "LlamaModel", HIDDEN),
    head("opt", "OPTModel", HIDDEN, word_embed_proj_dim=32),
    head("t5", "T5Model", HIDDEN),
    head("t5", "T5EncoderModel", HIDDEN, slow=False),
    head("wav2vec2", "Wav2Vec2Model", HIDDEN),
]


def assert_fields_match(output, outputs, fields):
    for field in fields:
        ours = getattr(output, field)
        by_position = ours.shape[:2] == output.attention_mask.shape
        theirs = np.concatenate([getattr(each, field)[0 if by_position else slice(None)] for each in outputs])
        harness.assert_close(harness.real(output, field) if by_position else ours, theirs)


@pytest.mark.parametrize(("case", "fields"), HEADS)
def test_heads(case, fields):
    reference, folder = harness.checkpoint(case)
    inputs = harness.batch(reference.config)
    assert_fields_match(jquant.load(folder)(**inputs), harness.alone(reference, inputs), fields)


@pytest.mark.parametrize(
    "kind", ["ForSequenceClassification", pytest.param("ForQuestionAnswering", marks=pytest.mark.slow)]
)
def test_bart_feeds_its_input_to_the_decoder(kind):
    reference, folder = harness.checkpoint(FAMILIES["bart"].with_head(f"Bart{kind}"))
    inputs = {name: harness.batch(reference.config)[name] for name in ("input_ids", "attention_mask")}
    model = jquant.load(folder)
    if kind == "ForSequenceClassification":
        with pytest.raises(InputError, match="end token"):
            model(**inputs)
    inputs["input_ids"][:, [6, 8]] = reference.config.eos_token_id
    assert_fields_match(model(**inputs), harness.alone(reference, inputs), ENCODER_HEADS[kind])


def test_a_masked_language_model_gives_hidden_states_too():
    reference, folder = harness.family("bert")
    inputs = harness.batch(reference.config)
    assert_fields_match(jquant.load(folder)(**inputs), harness.alone(reference.bert, inputs), HIDDEN)


def test_a_bare_encoder_that_is_called_a_masked_language_model():
    _, folder = harness.checkpoint(FAMILIES["roberta"].with_head("RobertaModel"))
    harness.assert_same_model(harness.rewritten(folder, architectures=["RobertaForMaskedLM"]), folder)


def test_the_pooler_may_be_absent():
    model = jquant.load(harness.rewritten(harness.family("roberta")[1], architectures=["RobertaModel"]))
    assert model.head is None


@pytest.mark.parametrize(("name", "stem"), [("bert", "Bert"), ("wav2vec2", "Wav2Vec2")])
def test_pretraining_checkpoints_load_without_their_extras(name, stem):
    _, folder = harness.checkpoint(FAMILIES[name].with_head(f"{stem}ForPreTraining"))
    assert jquant.load(folder).spec.encoder == jquant.load(harness.family(name)[1]).spec.encoder
