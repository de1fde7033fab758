"""Writes a folder a shard at a time."""

import dataclasses
import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy

from jquant import specs
from jquant.checkpoints.files import Files
from jquant.checkpoints.linear import Linear
from jquant.checkpoints.saved.layers import part_entry, part_tensors
from jquant.checkpoints.saved.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    LayerEntry,
    Manifest,
    other_weights,
    read_manifest,
)
from jquant.checkpoints.saved.spec_json import from_json, to_json
from jquant.checkpoints.staging import check_room, commit, staged, sync
from jquant.errors import SaveError
from jquant.models.origin import Origin
from jquant.nn.weights import parts_of
from jquant_kernels import Activations

SHARD_BYTES = 256 << 20
_FIRST_SHARD_BYTES = 32 << 20


@dataclasses.dataclass(frozen=True)
class ReadyLayer:
    """A layer of the model, on its way into the model or into a file."""

    path: str
    linear: Linear
    activations: Activations


def write_folder(
    folder: Path,
    spec: specs.ModelSpec,
    origin: Origin,
    layers: Iterable[ReadyLayer],
    companions: Mapping[str, Path],
    *,
    overwrite: bool,
    shard_bytes: int,
) -> list[Path]:
    """Gives the files that it wrote."""
    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise SaveError(f"shard_bytes is {shard_bytes!r}; use a positive number of bytes.")
    # What could not be read back is not written.
    described = to_json(from_json(to_json(spec)))
    config = {
        key: value
        for key, value in origin.config.items()
        if not key.endswith(("quantization_config", "compression_config"))
    }
    documents = {"config.json": config, "generation_config.json": origin.generation_config}
    names = sorted({*documents, *companions})
    if reserved := [name for name in companions if name == MANIFEST or name.startswith(("jquant-", ".jquant"))]:
        raise SaveError(f"{reserved[0]} cannot be copied, since the format uses that name.")
    with staged(folder) as staging:
        earlier = read_manifest(Files.locate(folder))
        if earlier is not None and not overwrite:
            cure = "choose another folder, or pass `overwrite=True` or `--overwrite`"
            raise SaveError(f"{folder} already holds a saved model; {cure}.")
        ours = earlier.all_files if earlier else []
        check_room(folder, names, ours)
        if others := other_weights(Files.locate(folder), ours):
            raise SaveError(f"{folder} holds another tool's {others[0]}; choose another folder.")
        for name, path in companions.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, staging / name)
        for name, document in documents.items():
            (staging / name).write_text(json.dumps(document, indent=2) + "\n")
        quantized: dict[str, LayerEntry] = {}
        tensors = (tensor for layer in layers for tensor in _tensors(layer, quantized))
        shards = _write_shards(staging, tensors, shard_bytes)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            family=origin.family,
            spec=described,
            quantized=quantized,
            shards=shards,
            files=names,
        )
        (staging / MANIFEST).write_text(manifest.model_dump_json() + "\n", encoding="utf-8")
        commit(folder, ours)
    return [folder / name for name in manifest.all_files]


def _tensors(layer: ReadyLayer, quantized: dict[str, LayerEntry]) -> Iterator[tuple[str, np.ndarray]]:
    """The layer's tensors. If it is quantized, its entry is added to `quantized`."""
    weight, bias = layer.linear.weight, layer.linear.bias
    if isinstance(weight, np.ndarray):
        yield f"{layer.path}.weight", weight
    else:
        parts = parts_of(weight)
        # Pydantic's first use copies this frame's locals, so a frame for all layers would keep the first and largest.
        quantized[layer.path] = LayerEntry(activations=layer.activations, parts=list(map(part_entry, parts)))
        for index, part in enumerate(parts):
            yield from part_tensors(layer.path, index, part).items()
    if bias is not None:
        yield f"{layer.path}.bias", bias


def _write_shards(staging: Path, tensors: Iterable[tuple[str, np.ndarray]], shard_bytes: int) -> dict[str, str]:
    """Each shard is written while the first half of the next is made."""
    digests: dict[str, Future[str]] = {}
    syncs: list[Future[None]] = []
    shard: dict[str, np.ndarray] = {}
    size = written = 0
    with ThreadPoolExecutor(1) as pool:

        def write() -> None:
            name = f"jquant-{len(digests) + 1:05}.safetensors"
            digests[name] = pool.submit(_write_shard, staging / name, shard)
            # The commit would otherwise wait for the disk to take all shards.
            syncs.append(pool.submit(sync, staging / name))

        for name, array in tensors:
            # A shard waits in memory, so the first are small and later ones grow with what has been written.
            most = min(shard_bytes, max(_FIRST_SHARD_BYTES, written // 16))
            if size + array.nbytes > most // 2 and digests:
                next(reversed(digests.values())).result()
            if shard and size + array.nbytes > most:
                write()
                shard, size, written = {}, 0, written + size
            # The library writes an array's memory as it lies.
            shard[name] = np.ascontiguousarray(array)
            size += array.nbytes
        write()
    shards = {name: digest.result() for name, digest in digests.items()}
    for pending in syncs:
        pending.result()
    return shards


def _write_shard(path: Path, tensors: dict[str, np.ndarray]) -> str:
    """Gives its digest."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].view(np.uint8).data)
    try:
        safetensors.numpy.save_file(tensors, path, {"digest": digest.hexdigest()})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    # The library makes files that only their owner can read.
    shutil.copymode(path.with_name("config.json"), path)
    return digest.hexdigest()
