"""Windowed layers keep only their window, whatever is done with the cache. The reference is a pass without a cache."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jquant
from jquant import specs
from jquant.cache import REWINDABLE
from jquant.errors import InputError
from tests import tiny
from tests.generation import models

LENGTH, CAPACITY, WINDOW, SLOTS = 640, 1024, 40, 256
IDS = tiny.token_ids(3, LENGTH)


@functools.cache
def twin():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
    return tiny.build("Qwen2ForCausalLM", **tiny.LLAMA | layers, sliding_window=WINDOW)


@functools.cache
def model():
    return jquant.load(tiny.save(twin()))


@functools.cache
def expected():
    return twin()(torch.tensor(IDS)).logits.numpy()


def feed(cache, counts, *, columns=None, texts=(0, 1, 2), ours=None, logits=None, atol=2e-4):
    """Gives row `b` the next `counts[b]` tokens of text `texts[b]`, and checks their logits."""
    counts, texts = np.broadcast_to(counts, len(texts)), np.array(texts)[:, None]
    steps = np.arange(columns or counts.max())
    positions, mask = np.minimum(np.asarray(cache.lengths)[:, None] + steps, LENGTH - 1), steps < counts[:, None]
    output = (ours or model())(IDS[texts, positions], mask, past_key_values=cache)
    wanted = (expected() if logits is None else logits)[texts, positions]
    np.testing.assert_allclose(np.asarray(output.logits)[mask], wanted[mask], atol=atol)
    return output.past_key_values


def filled(counts, capacity=CAPACITY):
    return feed(model().init_cache(3, capacity), counts, columns=400)


def sizes(cache):
    return sorted(layer.capacity for layer in cache.layers.values())


def test_only_the_full_layer_has_the_whole_capacity():
    cache = jax.eval_shape(lambda ours: ours.init_cache(1, 100_000), model())
    assert sizes(cache) == [SLOTS, 100_000] and cache.capacity == 100_000
    assert sizes(jax.eval_shape(lambda ours: ours.init_cache(1, 100), model())) == [100, 100]


def test_rows_slide_at_their_own_pace():
    cache = model().init_cache(3, CAPACITY)
    for _ in range(LENGTH // 8):
        cache = feed(cache, [8, 5, 1], columns=8)
    assert sizes(cache) == [SLOTS, CAPACITY] and (cache.shortest_rewind > 0).tolist() == [True, True, False]


def test_calls_longer_than_the_buffer():
    cache = feed(feed(filled([400, 255, 3]), 8), [200, 0, 400])
    assert sizes(feed(cache, 8)) == [SLOTS, CAPACITY]


def test_single_tokens_can_always_be_rewound():
    cache = filled([250, 240, 400])
    for _ in range(20):
        cache = feed(cache, 1)
        assert (cache.lengths - cache.shortest_rewind >= REWINDABLE).all()
    feed(cache.rewound(cache.shortest_rewind), 8)
    feed(cache.rewound(np.array([0, 200, 420])), 8)
    feed(dataclasses.replace(cache, lengths=cache.lengths * 0), 8)


@pytest.mark.slow
def test_rewinding_too_far_is_an_error_or_nan():
    cache = filled(400)
    lengths = cache.shortest_rewind - np.array([0, 1, 0])
    with pytest.raises(InputError, match="Row 1 of the cache cannot go back"):
        cache.rewound(lengths)
    call = jax.jit(lambda ours, cache: ours(IDS[:, :8], past_key_values=cache))
    for lost in jax.jit(type(cache).rewound)(cache, lengths), dataclasses.replace(cache, lengths=lengths):
        for _ in range(2):
            output = call(model(), lost)
            assert np.isnan(output.logits).all((1, 2)).tolist() == [False, True, False]
            lost = output.past_key_values


@pytest.mark.parametrize("capacity", [pytest.param(200, marks=pytest.mark.slow), 400])
def test_growing(capacity):
    cache = filled([capacity, 150, 3], capacity).grown(CAPACITY)
    assert sizes(cache) == [SLOTS, CAPACITY]
    feed(feed(cache, 8), 200, columns=400)


@pytest.mark.slow
def test_shrinking_after_a_slide():
    cache = filled(270).rewound(190).grown(200)
    assert sizes(cache) == [200, 200] and cache.shortest_rewind.all()
    feed(cache, 8)


def test_a_row_that_has_lost_keys_stays_lost_until_it_is_emptied():
    cache = filled([9, 4, 0])
    with pytest.raises(InputError, match="9 tokens does not fit 4 slots"):
        cache.grown(4)
    with pytest.raises(InputError, match="3 rows has no row 3"):
        cache.rows([0, 3])
    shrunk = jax.jit(lambda cache: cache.grown(4).grown(CAPACITY))(cache)
    overfull = dataclasses.replace(cache, lengths=jnp.array([CAPACITY + 1, 4, 0])).grown(2 * CAPACITY)
    for lost in (shrunk, shrunk.rewound(6), overfull):
        assert lost.lengths[0] > lost.capacity and lost.lengths[1:].tolist() == [4, 0]
    feed(shrunk.rewound(np.array([0, 4, 0])), 8)


def test_moving_rows():
    cache = filled([400, 300, 20])
    feed(cache.reordered([1, 1, 0]), 8, texts=(1, 1, 0))
    feed(cache.forked(jnp.array([0, 0, 0]), jnp.array([CAPACITY, 0, 0])), 8, texts=(0, 0, 0))
    other = filled([100, 390, 5], 400).rows([1, 0])
    feed(cache.with_rows([2, 3], other), 8, texts=(0, 1, 1))


@pytest.mark.parametrize("shared", [300, 390])
def test_a_fork_copies_what_follows_the_shared_tokens(shared):
    """After 300 tokens the row's window has another offset than its source's, and after 390 it has the same."""
    cache = feed(model().init_cache(3, CAPACITY), [390, shared, 390], columns=400, texts=(0, 0, 0))
    cache = feed(cache, [8, 0, 0], texts=(0, 0, 0))
    cache = cache.forked(jnp.zeros(3, jnp.int32), jnp.array([CAPACITY, shared, 390]))
    feed(cache, 8, texts=(0, 0, 0))


@pytest.mark.slow
def test_an_int8_cache_slides_with_its_scales():
    whole = model().init_cache(3, LENGTH, dtype="int8")
    whole = dataclasses.replace(whole, windows=()).grown(LENGTH)
    logits = np.asarray(model()(IDS, past_key_values=whole).logits)
    cache = feed(model().init_cache(3, CAPACITY, dtype="int8"), 400, logits=logits, atol=0.02)
    for _ in range(25):
        cache = feed(cache, 8, logits=logits, atol=0.02)


@pytest.mark.slow
def test_a_bias_follows_the_slots():
    biased = jquant.load(tiny.save(models.twin("alibi")))
    for body in biased.decoder.bodies(jquant.nn.attention.SelfAttention):
        assert isinstance(body.spec.position, specs.Alibi)
        body.spec = body.spec.replace(window=WINDOW)
    cache, logits = biased.init_cache(3, CAPACITY), np.asarray(biased(IDS).logits)
    assert sizes(cache) == [SLOTS, SLOTS]
    for _ in range(6):
        cache = feed(cache, [100, 70, 1], ours=biased, logits=logits)


@pytest.mark.parametrize("num_beams", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_generation_gives_transformers_tokens_across_slides(num_beams):
    ids, mask = tiny.left_padded([IDS[0, :245], IDS[1, :300]])
    options = {"max_new_tokens": 30, "min_new_tokens": 30, "num_beams": num_beams}
    models.assert_matches(model(), twin(), input_ids=ids, attention_mask=mask, **options)


def test_a_step_copies_buffers_only_when_it_slides():
    step = jax.jit(lambda ours, cache: ours(IDS[:, :1], past_key_values=cache).past_key_values, donate_argnums=1)
    text = step.lower(model(), model().init_cache(3, CAPACITY)).compile().as_text()
    unslid = re.search(r"conditional\(.*branch_computations=\{(%[\w.]+)", text[text.index(f"f32[3,2,{SLOTS},16]") :])[1]
    for name in "ENTRY", unslid + " ":
        body = text.partition(f"\n{name}")[2].partition("\n}")[0]
        assert f"f32[3,2,{SLOTS},16]" in body
        assert not re.search(rf"= f32\[3,2,({SLOTS}|{CAPACITY}),16\]\S* (copy|fusion)\(", body)


@pytest.mark.slow
def test_replacing_rows_that_share_their_memory():
    bart, source = models.model("bart"), models.inputs("bart")
    cache = bart.init_cache(3, 16, encoder_outputs=bart.encode(**source))
    cache = bart(decoder_input_ids=IDS[:, :4], past_key_values=cache).past_key_values
    changed = cache.repeated(2).with_rows(jnp.array([0, 1]), cache.rows(jnp.array([2])).repeated(2))
    wanted = cache.rows(jnp.array([2, 1, 2]))
    jax.tree.map(np.testing.assert_array_equal, changed.rows(jnp.array([1, 3, 4])), wanted)
    assert len(changed.memory_lengths) == 3 and wanted.memory_lengths.tolist() == [13, 5, 13]
