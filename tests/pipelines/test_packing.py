import numpy as np
import pytest

import jquant
from jquant.pipelines.encoders.packing import can_pack, packs
from tests import tiny
from tests.pipelines import checkpoints

TEXTS = ["a b", "the cat naps.", "dog", "the dog naps. a cat naps. a b"] * 3


@pytest.mark.parametrize("longest", [14, 130])
def test_every_text_lies_in_one_pack_with_almost_no_padding(longest):
    items = [[length] * length for length in np.random.default_rng(0).integers(5, longest, 1001).tolist()]
    seen, widths = [], []
    for pack in packs([len(item) for item in items], 32):
        assert [row.tolist() for row in pack.split(pack.join(items))] == [items[index] for index in pack.indices]
        assert len(pack.indices) <= 32
        seen, widths = seen + pack.indices, [*widths, pack.width]
    assert sorted(seen) == list(range(len(items)))
    assert len(set(widths)) <= 2 and sum(widths) < 1.03 * sum(map(len, items))


def test_a_text_longer_than_a_row_is_alone_and_the_batch_size_holds():
    assert [pack.indices for pack in packs([3, 9000, 5, 2], 2)] == [[0, 2], [1], [3]]


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("RobertaForSequenceClassification", checkpoints.BERT),
        pytest.param("BertForQuestionAnswering", checkpoints.BERT, marks=pytest.mark.slow),
        pytest.param("T5EncoderModel", {"d_model": 32, "d_ff": 32, "num_layers": 1}, marks=pytest.mark.slow),
        pytest.param("BartModel", checkpoints.SEQ2SEQ, marks=pytest.mark.slow),
    ],
)
def test_packs_give_what_padded_batches_give(architecture, config):
    tokenizer = checkpoints.word_tokenizer()
    source = tiny.build(architecture, vocab_size=len(tokenizer), **config)
    labelled, results = "For" in architecture, []
    for backend in ("cpu", "reference"):
        read = jquant.pipeline(source, "feature-extraction", tokenizer=tokenizer, backend=backend)
        assert can_pack(read.model, labelled=labelled) == (backend == "cpu")
        rows = read.tokenize(TEXTS, None)
        results.append(dict(read.logits(rows) if labelled else read.states(rows)))
    for index in range(len(TEXTS)):
        np.testing.assert_allclose(results[0][index], results[1][index], atol=1e-4, strict=True)


def test_a_pipeline_follows_changes_to_its_model():
    tokenizer = checkpoints.word_tokenizer()
    embed = jquant.pipeline(tiny.build("BertModel", vocab_size=len(tokenizer), **checkpoints.BERT), tokenizer=tokenizer)
    before, norm = embed("dog"), embed.model.encoder.blocks[-1].feed_forward_post_norm
    norm.bias[...] += 1
    np.testing.assert_allclose(embed("dog"), before + 1, atol=1e-6)
    norm.assign(norm.scale[...], norm.bias[...] + 1)
    np.testing.assert_allclose(embed("dog"), before + 2, atol=1e-6)
