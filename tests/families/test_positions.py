"""Rotary settings in both spellings, long contexts, and positions in 16 bits."""

import jax.numpy as jnp
import numpy as np
import pytest

import jquant
import jquant_kernels
from jquant.errors import UnsupportedModelError
from jquant.nn.context import Context
from tests import tiny
from tests.families import harness
from tests.families.cases import FAMILIES, SCALINGS


def respelled(folder, **config):
    return harness.rewritten(folder, without=["rope_parameters"], **config)


def scaled(kind):
    """A Llama whose context is 8 tokens, so that the batch has rows on both sides of it."""
    scaling = SCALINGS[kind] | ({"original_max_position_embeddings": 8} if kind != "linear" else {})
    parameters = {"rope_type": kind, "rope_theta": 5e5, **scaling}
    limit = 8 if kind == "dynamic" else 32
    return scaling, *harness.checkpoint(
        FAMILIES["llama"].switched(rope_parameters=parameters, max_position_embeddings=limit)
    )


@pytest.mark.parametrize("kind", SCALINGS)
def test_scalings_beyond_the_original_context(kind):
    scaling, reference, folder = scaled(kind)
    harness.assert_matches(folder, reference)
    for key in ("type", "rope_type"):
        harness.assert_same_model(respelled(folder, rope_theta=5e5, rope_scaling={key: kind, **scaling}), folder)
    inputs, unscaled = (
        harness.batch(reference.config),
        harness.reference(type(reference), respelled(folder, rope_theta=5e5)),
    )
    assert np.abs(harness.expected(unscaled, inputs) - harness.expected(reference, inputs)).max() > 0.01


def test_an_unknown_scaling_is_an_error():
    with pytest.raises(UnsupportedModelError, match="spiral"):
        jquant.load(respelled(harness.family("llama")[1], rope_scaling={"type": "spiral", "factor": 2.0}))


def longrope_phi3():
    parameters = {"rope_type": "longrope", **SCALINGS["longrope"], "original_max_position_embeddings": 16}
    return harness.checkpoint(
        FAMILIES["phi3"].switched(rope_parameters=parameters, original_max_position_embeddings=16)
    )


@pytest.mark.parametrize("kind", ["su", "yarn", "longrope"])
def test_phi3_names_for_longrope(kind):
    _, folder = longrope_phi3()
    factors = {name: SCALINGS["longrope"][name] for name in ("short_factor", "long_factor")}
    harness.assert_same_model(respelled(folder, rope_theta=10000.0, rope_scaling={"type": kind, **factors}), folder)


def test_long_factors_do_not_depend_on_the_cache_size():
    reference, folder = longrope_phi3()
    model, ids = jquant.load(folder), tiny.token_ids(1, 8)
    for capacity in (16, 64):
        logits = model(ids, past_key_values=model.init_cache(1, capacity)).logits
        harness.assert_close(logits, harness.run(reference, input_ids=ids).logits)


def test_gemma3_settings_for_each_layer_type_in_both_spellings():
    parameters = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    }
    _, folder = harness.checkpoint(FAMILIES["gemma3_text"].switched(rope_parameters=parameters))
    old = {"rope_theta": 5e5, "rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    old_folder = harness.rewritten(
        folder, without=["rope_parameters", "layer_types", "_sliding_window_pattern"], sliding_window_pattern=2, **old
    )
    harness.assert_same_model(old_folder, folder)
    assert jquant.load(folder).spec != jquant.load(harness.family("gemma3_text")[1]).spec


def test_neox_spelling():
    parameters = {"rope_type": "default", "rope_theta": 5e5, "partial_rotary_factor": 0.5}
    _, folder = harness.checkpoint(FAMILIES["gpt_neox"].switched(rope_parameters=parameters))
    harness.assert_same_model(respelled(folder, rotary_emb_base=500000, rotary_pct=0.5), folder)


def test_given_positions_choose_the_long_factors():
    _, reference, folder = scaled("longrope")
    inputs = {"input_ids": tiny.token_ids(1, 4), "position_ids": np.array([[20, 21, 22, 23]])}
    harness.assert_close(jquant.load(folder)(**inputs).logits, harness.run(reference, **inputs).logits)


def test_neighbouring_positions_stay_apart_in_bfloat16():
    model = jquant.load(harness.family("gemma")[1], dtype="bfloat16")

    def rotated(dtype):
        counts = {"starts": jnp.array([8190]), "lengths": jnp.array([8192]), "extents": jnp.array([8192])}
        context = Context(dtype=dtype, backend=model.backend, positions=jnp.array([[8190, 8191]]), **counts)
        rotation = model.decoder.blocks[0].attention.position.rotation(context)
        heads, _ = jquant_kernels.split_heads(jnp.ones((1, 2, 3, 16), dtype), 1, rotation)
        return np.asarray(heads[0, :, 0], np.float32)

    coarse = rotated(jnp.bfloat16)
    assert np.abs(coarse[0] - coarse[1]).max() > 0.5
    np.testing.assert_allclose(coarse, rotated(jnp.float32), atol=2**-8)
