"""A mesh gives what one device gives."""

import numpy as np
import pytest

from jquant import QFormat, Recipe, Scheme
from jquant.errors import InputError
from jquant.nn.rounding import DynamicRounding
from tests import tiny
from tests.checkpoints.harness import quantized
from tests.checkpoints.packers import PACKERS
from tests.families import harness
from tests.families.cases import FAMILIES, SWITCHES
from tests.pipelines import checkpoints as pipelines
from tests.sharding import jobs
from tests.sharding.checkpoints import GREEDY, INPUTS, TOLERANCE, assert_like_one_device, assert_same, odd_llama, source
from tests.sharding.workers import on_eight_devices, on_two_processes

WEIGHTS = ["float", "int8", "int4", "gptq4-ordered"]
EVERY_AXIS = "data=2,fsdp=2,model=2"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("mesh", "weights"),
    [
        *(("data=2,model=4", weights) for weights in WEIGHTS),
        *(pytest.param(*case, marks=slow) for case in (("model=8", "int4"), ("fsdp=8", "gptq4-ordered"))),
    ],
)
def test_eight_devices_give_the_logits(mesh, weights):
    folder, options = source(weights)
    assert_like_one_device(folder, mesh, **options)


@pytest.mark.parametrize("weights", ["int8", *(pytest.param(w, marks=slow) for w in WEIGHTS if w != "int8")])
def test_eight_devices_give_the_tokens(weights):
    folder, options = source(weights)
    assert_like_one_device(
        folder, EVERY_AXIS, {name: rows[[0, 1, 2, 1]] for name, rows in INPUTS.items()}, GREEDY, **options
    )


@slow
def test_two_processes_give_the_results():
    """A mesh's first axis crosses between the processes."""
    meshes = ["model=4", "data=2,model=2", "fsdp=2,model=2", "model=4"]
    runs = list(zip(meshes, WEIGHTS, [None, GREEDY, None, None], strict=True))

    def cases(on_mesh):
        return [((source(w)[0], mesh if on_mesh else None, INPUTS, more), source(w)[1]) for mesh, w, more in runs]

    expected = on_eight_devices(jobs.many_results, cases(False))
    for results in on_two_processes(jobs.many_results, cases(True)):
        for actual, wanted in zip(results, expected, strict=True):
            assert_same(actual, wanted)


@slow
def test_two_processes_search_and_sample_with_their_rows_apart():
    prompts = [tiny.token_ids(length, seed=length).tolist() for length in (9, 3, 5)]
    expected = on_eight_devices(jobs.searched_and_sampled, odd_llama(), None, prompts)
    assert on_two_processes(jobs.searched_and_sampled, odd_llama(), "data=2,model=2", prompts) == [expected] * 2


def test_an_assistant_stays_split():
    loaded, used = on_eight_devices(jobs.assistant_bytes, odd_llama(), "model=2")
    assert used == loaded


@slow
def test_rounded_activations_differ_by_no_more_than_their_rounding():
    """A last bit can tip an activation to the next int8 step, and a head of 16 shares its group with other zeros."""

    def logits(mesh, rounds):
        options = {"quantize": "int8", "round_activations": rounds}
        return on_eight_devices(jobs.results, odd_llama(), mesh, INPUTS, **options)["logits"]

    exact = logits(None, False)
    one, many = (harness.relative_error(logits(mesh, True), exact) for mesh in (None, "data=2,model=4"))
    assert 0 < many < 1.2 * one


_CASES = FAMILIES | dict(SWITCHES)
# Head norms, soft caps and windows, ALiBi, a bias in each layer, speech, an encoder, and a conformer with its adapter.
_STRUCTURES = [
    "qwen3",
    "gemma2-attn_logit_softcapping+final_logit_softcapping+query_pre_attn_scalar+sliding_window",
    "bloom-num_attention_heads",
    "umt5",
    "whisper",
    "bert",
    "wav2vec2-bert-use_intermediate_ffn_before_adapter",
]


@pytest.mark.parametrize("name", ["t5", *(pytest.param(name, marks=slow) for name in ("mixtral", *_STRUCTURES))])
def test_each_kind_of_model(name):
    reference, folder = harness.checkpoint(_CASES[name])
    inputs = harness.batch(reference.config)
    inputs |= {"output_cross_attentions": True} if reference.config.is_encoder_decoder else {}
    # Three shards divide none of the head counts.
    assert_like_one_device(
        folder, "data=2,model=3" if "bloom" not in name else "data=2,model=4", inputs, quantize="int8"
    )


@slow
def test_beam_search():
    reference, folder = harness.family("t5")
    inputs = {key: rows[:2] for key, rows in harness.batch(reference.config).items()}
    inputs |= {"output_cross_attentions": [(0, 3), (0, 0)]}
    assert_like_one_device(folder, "data=2,model=3", inputs, GREEDY | {"num_beams": 3, "num_return_sequences": 2})


@slow
@pytest.mark.parametrize("name", ["quanto-w8a8", "quark-mxfp4", "nf4"])
def test_each_kind_of_checkpoint(name):
    assert_like_one_device(source(name)[0], "fsdp=2,model=4")


@slow
def test_experts_with_an_input_order_each():
    folder = quantized(harness.family("mixtral")[1], PACKERS["gptq4-short-group"])[0]
    assert_like_one_device(folder, "fsdp=2,model=3")


@slow
@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(format=QFormat(bits=8), activations="int8"),
        Recipe(format=QFormat(bits=8), inputs=DynamicRounding(grid="int8", per_tensor=True)),
        Recipe(format=QFormat(bits=4, group_size=16, group_axis="output")),
    ],
    ids=["scale-for-each-token", "scale-for-the-batch", "groups-along-the-output"],
)
def test_scales_that_span_devices(recipe):
    assert_like_one_device(odd_llama(), "data=2,model=4", quantize=Scheme(dense=recipe))


@pytest.mark.parametrize(
    ("rows", "dtype", "share"), [(2, "float32", 1 / 8), pytest.param(3, "int8", 1 / 4, marks=slow)]
)
def test_a_cache_is_split_by_heads_and_by_the_rows_that_divide(rows, dtype, share):
    ids = tiny.token_ids(rows, 8)
    expected, _ = on_eight_devices(jobs.cached_logits, odd_llama(), None, ids, dtype)
    logits, held = on_eight_devices(jobs.cached_logits, odd_llama(), "data=2,model=4", ids, dtype)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=TOLERANCE)
    assert held == share


@slow
def test_the_embedding_and_the_head_can_be_called_alone():
    ids = np.array([[5, 130, 64, tiny.VOCABULARY, -1]])
    expected, found = (
        on_eight_devices(jobs.parts_called_alone, odd_llama(), mesh, ids) for mesh in (None, {"tensor": 4, "data": 2})
    )
    assert np.isnan(expected[0][0]).all(1).tolist() == [False, False, False, True, True]
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=TOLERANCE, strict=True)


def test_calls_that_cannot_work_say_what_to_do():
    with pytest.raises(InputError, match=r"under `jax\.set_mesh\(model\.mesh\)`"):
        on_eight_devices(jobs.called_under_explicit_axes, odd_llama(), tiny.token_ids(1, 2))
    with pytest.raises(InputError, match="call the model"):
        on_eight_devices(jobs.split_layer_called_alone, odd_llama(), "model=2")


@slow
def test_queues_kept_prompts_and_speculation():
    prompts = [tiny.token_ids(length, seed=length).tolist() for length in (9, 3, 5)]
    expected, found = (
        on_eight_devices(jobs.queued_and_reused, odd_llama(), m, prompts) for m in (None, "data=2,model=2")
    )
    assert found == expected and found[1] > 0


@slow
def test_pipelines():
    texts = ["a cat", "the dog naps", "hi"]
    for folder, options in ((pipelines.chat()[1], {"max_new_tokens": 5}), (pipelines.bert("BertForMaskedLM")[1], None)):
        given = texts if options else [f"{text} [MASK]" for text in texts]
        expected, found = (on_eight_devices(jobs.piped, folder, m, given, **options or {}) for m in (None, EVERY_AXIS))
        if options is None:
            expected, found = (
                [[guess.token for guess in guesses[0]] for guesses in each] for each in (expected, found)
            )
        assert found == expected


def test_kernels_and_collectives_do_not_wait_for_each_other():
    """Eight devices on two cores: devices that wait in a collective hold the threads that kernels ask for help."""
    folder, _ = source("int8")
    first, *rest = on_eight_devices(jobs.repeated_calls, folder, EVERY_AXIS, tiny.token_ids(8, 48), 150)
    assert np.isfinite(first).all() and all(np.array_equal(first, logits) for logits in rest)
