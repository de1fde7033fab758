"""Writes Llama models as GGUF, without a tokenizer: a checkpoint that llama.cpp quantizes, or random blocks."""

import ctypes
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cpu.contest import Setting
from benchmarks.cpu.files import checkpoint, folder_for, kept
from benchmarks.cpu.random_models import NORM_WEIGHT, RANDOM_MODELS, block_shapes


def gguf_files(scheme: str, model: str, setting: Setting) -> Path:
    folder = folder_for(model, setting)

    def quantize(path: Path) -> None:
        import llama_cpp

        floats = kept(folder / "float.gguf", lambda path: _write_floats(checkpoint(model), path))
        parameters = llama_cpp.llama_model_quantize_default_params()
        parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{scheme}")
        if llama_cpp.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(parameters)):
            raise RuntimeError(f"llama.cpp could not quantize {floats} to {scheme}")

    return kept(folder / f"{scheme}.gguf", quantize)


def random_gguf_files(model: str, setting: Setting) -> Path:
    config = RANDOM_MODELS[model]
    return kept(setting.cache / model / "Q4_0.gguf", lambda path: _write(path, config, _random_tensors(config)))


def _random_tensors(config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray, Any]]:
    """The types that llama.cpp's own Q4_0 has: Q6_K for a tied table."""
    import gguf

    rng, width = np.random.default_rng(0), config["hidden_size"]

    def blocks(rows: int, columns: int, kind: Any, scale_index: int, scale: float) -> tuple[np.ndarray, Any]:
        size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        halves = rng.integers(1 << 16, size=(rows, columns // size, block_bytes // 2), dtype=np.uint16)
        halves.view(np.float16)[..., scale_index] = scale / columns**0.5
        return halves.view(np.uint8).reshape(rows, -1), kind

    types, norm = gguf.GGMLQuantizationType, (np.full(width, NORM_WEIGHT, np.float32), None)
    yield "model.embed_tokens.weight", *blocks(config["vocab_size"], width, types.Q6_K, -1, 1e-3)
    yield "model.norm.weight", *norm
    block = {name: blocks(*shape, types.Q4_0, 0, 0.2) for name, shape in block_shapes(config).items()}
    if count := config.get("num_local_experts"):
        block["mlp.gate"] = rng.standard_normal((count, width), np.float32) / width**0.5, None
        for name in ("gate_proj", "up_proj", "down_proj"):
            rows, columns = block_shapes(config)[f"mlp.{name}"]
            stack, kind = blocks(count * rows, columns, types.Q4_0, 0, 0.2)
            block[f"mlp.experts.{name}"] = stack.reshape(count, rows, -1), kind
            del block[f"mlp.{name}"]
    for index in range(config["num_hidden_layers"]):
        for name, (tensor, kind) in (block | {"input_layernorm": norm, "post_attention_layernorm": norm}).items():
            yield f"model.layers.{index}.{name}.weight", tensor, kind


def _write_floats(folder: Path, path: Path) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit("The llama.cpp peer needs a Llama checkpoint without rope scaling.")

    def tensors() -> Iterator[tuple[str, np.ndarray, None]]:
        for name, parameter in model.named_parameters():
            weight = parameter.detach().float().numpy()
            if "q_proj" in name or "k_proj" in name:
                # llama.cpp rotates neighbouring features.
                halves = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[1])
                weight = halves.swapaxes(1, 2).reshape(weight.shape)
            yield name, weight.astype(np.float16 if weight.ndim == 2 else np.float32), None

    _write(path, json.loads(config.to_json_string(use_diff=False)) | config.rope_parameters, tensors())


def _write(path: Path, config: dict[str, Any], tensors: Iterable[tuple[str, np.ndarray, Any]]) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if "num_local_experts" in config:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor, kind in tensors:
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
