"""Writes a Llama checkpoint as GGUF, without a tokenizer, and has llama.cpp quantize it."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np


def quantized_gguf(folder: Path, scratch: Path, scheme: str) -> Path:
    target, floats, partial = scratch / f"{scheme}.gguf", scratch / "float.gguf", scratch / "partial.gguf"
    if target.exists():
        return target
    if not floats.exists():
        _write_floats(folder, partial)
        partial.rename(floats)
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{scheme}")
    if llama_cpp.llama_model_quantize(bytes(floats), bytes(partial), ctypes.byref(parameters)):
        raise RuntimeError(f"llama.cpp could not quantize {floats} to {scheme}")
    return partial.rename(target)


def _write_floats(folder: Path, path: Path) -> None:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise SystemExit("The llama.cpp peer needs a Llama checkpoint without rope scaling.")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring features.
            weight = weight.reshape(-1, 2, config.head_dim // 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
        dtype = np.float16 if weight.ndim == 2 else np.float32
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.astype(dtype))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
