"""Finds a transformers checkpoint's weights: safetensors or PyTorch files, single or sharded."""

from pathlib import Path

from jquant.checkpoints.files import Files, check_inside
from jquant.checkpoints.tensors import LazyTensor, open_safetensors
from jquant.checkpoints.torch_files import open_torch_file
from jquant.errors import CheckpointError, ModelNotFoundError

WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def open_file(path: Path) -> dict[str, LazyTensor]:
    return open_safetensors(path) if path.suffix == ".safetensors" else open_torch_file(path)


def open_tensors(files: Files, names: tuple[str, ...] = WEIGHTS) -> dict[str, LazyTensor]:
    """The tensors behind the first of `names` that the checkpoint has."""
    unreachable = None
    for name in names:
        try:
            path = files.find(name)
        except ModelNotFoundError as error:
            # With no list of the repository's files, the form that the cache holds may be a later one.
            if files.listing is not None:
                raise
            unreachable = unreachable or error
            continue
        if path is not None:
            return _open_shards(files, name) if name.endswith(".json") else open_file(path)
    raise unreachable or CheckpointError(f"{files.source} has no weights: none of {', '.join(names)}.")


def _open_shards(files: Files, index: str) -> dict[str, LazyTensor]:
    shards = (files.read_json(index) or {}).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
        raise CheckpointError(f"{index} of {files.source} needs a weight_map from tensor names to file names.")
    names = sorted(set(shards.values()))
    for shard in names:
        check_inside(shard, f"{index} of {files.source}")
    tensors: dict[str, LazyTensor] = {}
    for shard in names:
        if (path := files.find(shard)) is None:
            raise CheckpointError(f"The shard {shard} of {files.source} is missing; download it again.")
        tensors |= {name: tensor for name, tensor in open_file(path).items() if shards.get(name, shard) == shard}
    if lost := [name for name in shards if name not in tensors]:
        raise CheckpointError(f"{lost[0]} is missing from {shards[lost[0]]}, where {index} of {files.source} puts it.")
    return tensors
