"""PyTorch's pickles, and its models in memory."""

import collections
import copy
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch

import jquant
from jquant.checkpoints.torch_files import open_torch_file
from jquant.errors import CheckpointError, InputError
from tests import tiny
from tests.checkpoints.harness import assert_same_values, fingerprint, small_llama

FORMS = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "stream"])


def load(source, **options):
    return jquant.load(source, backend="reference", **options)


def awkward_tensors():
    base = torch.arange(24.0).reshape(4, 6) / 7
    return collections.OrderedDict(
        base=base,
        shared=base,
        transposed=base.T,
        window=base[1:3, 2::2],
        repeated=base[0].expand(2, 6),
        brain=base.bfloat16(),
        half=torch.nn.Parameter(base.half()),
        counts=torch.arange(5),
        flags=base > 1,
        scalar=torch.tensor(2.5),
    )


@FORMS
@pytest.mark.parametrize("protocol", [2, 4])
def test_mixed_dtypes_and_views_are_exact_without_torch(tmp_path, monkeypatch, is_zip, protocol):
    tensors = awkward_tensors() | ({"eight": torch.arange(4.0).to(torch.float8_e4m3fn)} if is_zip else {})
    torch.save(tensors, tmp_path / "t.bin", _use_new_zipfile_serialization=is_zip, pickle_protocol=protocol)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", None)
        found = {name: tensor.read() for name, tensor in open_torch_file(tmp_path / "t.bin").items()}
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert f"torch.{found[name].dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(found[name].astype(np.float64), tensor.detach().double().numpy(), strict=True)


@FORMS
@pytest.mark.parametrize("shards", [1, 3])
def test_a_checkpoint_of_pickles_is_the_same_model(tmp_path, is_zip, shards):
    model, folder = small_llama()
    shutil.copy(folder / "config.json", tmp_path)
    state = model.state_dict()
    if shards == 1:
        torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    else:
        places = {name: f"part{index % shards}.bin" for index, name in enumerate(state)}
        for shard in set(places.values()):
            part = {name: tensor for name, tensor in state.items() if places[name] == shard}
            torch.save(part, tmp_path / shard, _use_new_zipfile_serialization=is_zip)
        (tmp_path / "pytorch_model.bin.index.json").write_text(str({"weight_map": places}).replace("'", '"'))
    assert fingerprint(load(tmp_path)) == fingerprint(load(folder))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@FORMS
def test_a_pickle_that_names_other_code_is_refused_and_not_run(tmp_path, is_zip):
    torch.save({"w": Touches(tmp_path / "touched")}, tmp_path / "t.bin", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(CheckpointError, match=r"uses .*open.*runs no code"):
        open_torch_file(tmp_path / "t.bin")
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps({"w": 1}),
        b"\x80\x02}r\xff\xff\xff\xff.",
        b"\x80\x04\x8d" + (1 << 62).to_bytes(8, "little"),
        b"\x80\x02})" + b"\x85" * 100_000 + b"K\x01s.",
    ],
    ids=["not torch's", "huge memo index", "huge string", "deep key"],
)
def test_other_pickles_are_errors(tmp_path, content):
    (tmp_path / "t.bin").write_bytes(content)
    with pytest.raises(CheckpointError, match="not a whole PyTorch file"):
        open_torch_file(tmp_path / "t.bin")


def test_a_view_larger_than_its_file_is_not_expanded(tmp_path):
    torch.save({"w": torch.ones(1).expand(1 << 20, 1 << 20)}, tmp_path / "t.bin")
    with pytest.raises(CheckpointError, match="more than the file holds"):
        open_torch_file(tmp_path / "t.bin")["w"].read()


def test_a_model_in_memory_is_copied_with_its_dtype_and_settings(tmp_path):
    model = copy.deepcopy(small_llama()[0]).bfloat16()
    model.generation_config.max_new_tokens = 7
    expected, ours = load(tiny.save(model)), load(model)
    for parameter in model.parameters():
        parameter.zero_()
    assert fingerprint(ours) == fingerprint(expected)
    assert ours.embedding.stored_weight().dtype == "bfloat16"
    jquant.save(ours, tmp_path)
    assert load(tmp_path).origin.generation_config["max_new_tokens"] == 7


def test_the_class_in_memory_picks_the_head():
    assert load(small_llama()[0].model).head is None


def test_a_state_dict_takes_its_config_in_any_form():
    model, folder = small_llama()
    for config in (model.config, model.config.to_dict(), folder):
        assert_same_values(load(model.state_dict(), config=config), load(folder))
    with pytest.raises(InputError, match="need `config`"):
        load(model.state_dict())
    with pytest.raises(CheckpointError, match="no plain tensor"):
        load({name: tensor.to("meta") for name, tensor in model.state_dict().items()}, config=folder)
