"""Cutting weights on the host, which needs no devices."""

import itertools

import jax
import numpy as np
import pytest

import jquant
from jquant.errors import InputError
from jquant.nn.weights import Composite, Part
from jquant.sharding import resolve_mesh
from jquant.sharding.cuts import Columns, Rows, Whole
from jquant.sharding.shares import even_share, head_shares
from jquant_kernels import QArray, QFormat
from tests.checkpoints.harness import as_floats

FORMATS = {
    "float": None,
    "rows": QFormat(bits=8),
    "three-bits": QFormat(bits=3, group_size=32, zero="point"),
    "long-groups": QFormat(bits=4, group_size=128, zero="shift"),
    "odd-groups": QFormat(bits=6, group_size=24),
    "one-group": QFormat(bits=2, group_size=512),
}


def weight_of(shape, format, *, ordered=False):
    rng = np.random.default_rng(0)
    if format is None:
        return rng.standard_normal(shape, np.float32)
    groups = format.scale_shape(shape)
    zeros = {"point": rng.integers(2**format.bits, size=groups, dtype=np.uint8), "shift": rng.random(groups)}
    order = np.argsort(rng.random((*shape[:-2], shape[-1]))) if ordered else None
    codes = rng.integers(2**format.bits, size=shape, dtype=np.uint8)
    return QArray.from_codes(codes, rng.random(groups), format, zero=zeros.get(format.zero), order=order)


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for first, second in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(first, second, strict=True)


def test_every_query_head_is_computed_once_and_beside_its_keys():
    heads = [(9, 3), (15, 5), (71, 1), (12, 12), (32, 8), (2, 2)]
    for (count, kv_heads), shards in itertools.product(heads, (2, 3, 4, 8, 16)):
        queries, keys = (np.array(share.blocks) for share in head_shares(count, kv_heads, 8, shards))
        assert sorted(queries[queries >= 0]) == list(range(count))
        read = keys.repeat(queries.shape[1] // keys.shape[1], axis=1)
        assert (read == queries // (count // kv_heads))[queries >= 0].all()
    assert [share.blocks[:2] for share in head_shares(32, 8, 8, 16)] == [((0, 1), (2, 3)), ((0,), (0,))]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("experts", [(), (2,)], ids=["matrix", "experts"])
def test_column_shards_sum_to_the_product_and_join_exactly(name, experts):
    shares = [head_shares(9, 3, 20, 2)[0], head_shares(9, 3, 20, 8)[0], even_share(180, 3)]
    x = np.random.default_rng(1).standard_normal(180)
    for share, ordered in itertools.product(shares, (False, True)):
        weight = weight_of((*experts, 5, 180), FORMATS[name], ordered=ordered)
        cut = Columns.of(weight, share)
        shards = [cut.shard(weight, index) for index in range(len(share.blocks))]
        # Padding holds values that would spoil the sum.
        local, total = np.where(share.features < 0, 1e9, x[share.features]), 0
        for shard, own in zip(shards, local, strict=True):
            fed = local.ravel() if cut.is_reordered else own
            if getattr(shard, "order", None) is not None:
                fed, shard = np.append(fed, 0)[shard.order], QArray(**vars(shard) | {"order": None})
            total += (as_floats(shard) * fed[..., None, :]).sum(-1)
        np.testing.assert_allclose(total, as_floats(weight) @ x, rtol=1e-9)
        assert_identical(cut.joined(shards), weight)


def test_groups_and_words_are_never_split():
    for format in filter(None, FORMATS.values()):
        stored = Columns.of(weight_of((2, 180), format), head_shares(9, 3, 20, 4)[0]).stored
        assert stored.width % (format.group_size or 1) == stored.width * format.bits % 32 == 0
    # Llama-2-7B's 86 groups on 4 devices, and SmolLM2-135M's 12 on 8, where whole groups would add a third.
    assert (even_share(11008, 4).width, even_share(1536, 8).width) == (22 * 128, 192)


def test_fused_rows_are_ordered_by_shard():
    queries, keys = head_shares(4, 2, 2, 2)
    ordered = weight_of((8, 64), FORMATS["three-bits"], ordered=True)
    for weight in (weight_of((16, 64), FORMATS["rows"]), Composite((Part(ordered), Part(weight_of((8, 64), None))))):
        cut = Rows.of(weight, (queries, keys, keys))
        shards = [cut.shard(weight, index) for index in range(2)]
        np.testing.assert_array_equal(as_floats(shards[1]), as_floats(weight)[[4, 5, 6, 7, 10, 11, 14, 15]])
        assert_identical(cut.joined(shards), weight)
    assert isinstance(Rows.of(weight, (even_share(16, 2),)), Whole)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ("model", "such as 'model=4'"),
        ("model=1,model=1", "such as 'model=4'"),
        (4, "such as 'model=4'"),
        ({}, "such as 'model=4'"),
        ({"x": 1}, "name them 'data', 'fsdp' and 'model'"),
        ({"model": 1, "tensor": 1}, "name them"),
        ({"model": 0}, "positive whole numbers"),
        ({"model": 1.0}, "positive whole numbers"),
        ("data=-1,model=-1", "-1 at most once"),
        ("data=64,model=64", "needs 4096 devices"),
    ],
)
def test_a_bad_mesh_is_refused_before_anything_is_read(mesh, message):
    with pytest.raises(InputError, match=message):
        jquant.load("no/such-model", mesh=mesh)


def test_the_model_axis_has_neighbouring_devices():
    mesh = resolve_mesh(" model = 1, data=-1").mesh
    assert tuple(mesh.shape.items()) == (("data", jax.device_count()), ("model", 1))


def test_a_mesh_takes_only_loaded_models():
    with pytest.raises(InputError, match="A mesh takes a model from"):
        jquant.to(jquant.nn.Dense(4, 4), mesh="model=1")
