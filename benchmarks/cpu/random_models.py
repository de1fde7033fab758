"""Llama models with random codes, which cost no rounding: two large ones, and other tools' 4-bit checkpoints."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cpu.contest import Setting
from benchmarks.cpu.files import checkpoint, folder_for, kept, scheme_name

type Tensors = dict[str, np.ndarray]

# The shapes of Llama 3.2 3B.
_LLAMA_3B: dict[str, Any] = {
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "num_hidden_layers": 28,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
# A Mixtral of 1.3B weights, of which a token reads 0.4B.
_EXPERTS = _LLAMA_3B | {
    "hidden_size": 1024,
    "intermediate_size": 512,
    "num_attention_heads": 16,
    "num_hidden_layers": 24,
    "vocab_size": 49152,
    "num_local_experts": 32,
    "num_experts_per_tok": 8,
}
# Blocks then add little to a token's embedding, so routing follows the token and does not settle on a few experts.
NORM_WEIGHT = 2.0**-8
RANDOM_MODELS = {"random-3b": _LLAMA_3B, "random-experts": _EXPERTS}


def block_shapes(config: dict[str, Any]) -> dict[str, tuple[int, int]]:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    return {
        **{
            f"self_attn.{name}_proj": (rows, width)
            for name, rows in zip("qkvo", (width, keys, keys, width), strict=True)
        },
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }


def random_jquant_files(scheme: str, model: str, setting: Setting) -> Path:
    def write(folder: Path) -> None:
        import jquant
        from benchmarks.accelerator.weights import Llama, random_model
        from jquant.nn.layer import layers

        config = RANDOM_MODELS[model]
        spec = Llama(
            width=config["hidden_size"],
            hidden=config["intermediate_size"],
            num_heads=config["num_attention_heads"],
            num_kv_heads=config["num_key_value_heads"],
            num_layers=config["num_hidden_layers"],
            vocabulary=config["vocab_size"],
            experts=config.get("num_local_experts", 0),
            chosen_experts=config.get("num_experts_per_tok", 0),
        ).spec.replace(head=jquant.specs.LanguageHead(tied=True))
        made = random_model(spec, jquant.quantization.SCHEMES[scheme], "reference")
        for _, layer in layers(made):
            if len(layer.weight_shape) == 1:
                layer.assign(np.full(layer.weight_shape, NORM_WEIGHT, np.float32))
        jquant.save(made, folder, files_from=False)

    return kept(setting.cache / model / scheme_name(scheme), write)


def imported_files(tool: str, model: str, setting: Setting) -> Path:
    """A checkpoint of `model`'s shapes. As the tools leave it, the table and the head stay in 16 bits."""

    def write(folder: Path) -> None:
        import safetensors.numpy

        config = json.loads((checkpoint(model) / "config.json").read_text()) | {"tie_word_embeddings": True}
        (settings, layer), rng, width = IMPORTED[tool], np.random.default_rng(0), config["hidden_size"]
        table = rng.standard_normal((config["vocab_size"], width), np.float32) / width**0.5
        norm = np.ones(width, np.float16)
        tensors = {"model.embed_tokens.weight": table.astype(np.float16), "model.norm.weight": norm}
        quantized = []
        for block in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
            tensors |= {f"{block}.{name}_layernorm.weight": norm for name in ("input", "post_attention")}
            for name, shape in block_shapes(config).items():
                quantized.append(f"{block}.{name}")
                tensors |= {f"{block}.{name}.{suffix}": tensor for suffix, tensor in layer(rng, *shape).items()}
        folder.mkdir()
        if "quant_method" in settings:
            config["quantization_config"] = settings
        else:
            (folder / "quanto_qmap.json").write_text(json.dumps(dict.fromkeys(quantized, settings)))
        (folder / "config.json").write_text(json.dumps(config))
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")

    return kept(folder_for(model, setting) / tool, write)


def _words(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.integers(-(1 << 31), 1 << 31, shape, np.int32)


def _scales(rng: np.random.Generator, columns: int, *shape: int) -> np.ndarray:
    return (rng.uniform(0.1, 0.2, shape) / columns**0.5).astype(np.float16)


def _awq(rng: np.random.Generator, rows: int, columns: int) -> Tensors:
    groups = columns // 64
    return {
        "qweight": _words(rng, columns, rows // 8),
        "qzeros": _words(rng, groups, rows // 8),
        "scales": _scales(rng, columns, groups, rows),
    }


def _quark(rng: np.random.Generator, rows: int, columns: int) -> Tensors:
    return dict(zip(("weight", "weight_zero_point", "weight_scale"), _awq(rng, rows, columns).values(), strict=True))


def _gptq(rng: np.random.Generator, rows: int, columns: int) -> Tensors:
    groups = -(-columns // 128)
    return {
        "qweight": _words(rng, columns // 8, rows),
        # Zero points are stored less one, so a field of 15 does not occur.
        "qzeros": _words(rng, groups, rows // 8) & 0x77777777,
        "scales": _scales(rng, columns, groups, rows),
        "g_idx": np.arange(columns, dtype=np.int32) // 128,
    }


def _ordered_gptq(rng: np.random.Generator, rows: int, columns: int) -> Tensors:
    tensors = _gptq(rng, rows, columns)
    # The order comes from a layer's inputs, so layers that read the same inputs share it.
    return tensors | {"g_idx": np.random.default_rng(columns).permutation(tensors["g_idx"])}


def _quanto(rng: np.random.Generator, rows: int, columns: int) -> Tensors:
    # quanto's own choice of a group size.
    size = next(size for size in (128, 96, 64, 32) if columns % size == 0)
    scale, one = _scales(rng, columns, rows * columns // size, 1), np.ones((), np.float16)
    return {
        "weight._data._data": _words(rng, len(scale) // 2, size // 4).view(np.uint8),
        "weight._scale": scale,
        "weight._shift": (scale * rng.uniform(6, 9, scale.shape)).astype(np.float16),
        "input_scale": one,
        "output_scale": one,
    }


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "checkpoint_format": "gptq"}
_QUARK_WEIGHT = {"dtype": "uint4", "is_dynamic": False, "qscheme": "per_group", "ch_axis": -1, "group_size": 64}
# AWQ and Quark need groups that divide the width, and 128 does not divide SmolLM2's.
IMPORTED: dict[str, tuple[dict[str, Any], Callable[[np.random.Generator, int, int], Tensors]]] = {
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}, _awq),
    "gptq": (_GPTQ | {"desc_act": False}, _gptq),
    "gptq-ordered": (_GPTQ | {"desc_act": True}, _ordered_gptq),
    "quanto": ({"weights": "qint4", "activations": "none"}, _quanto),
    "quark": (
        {
            "quant_method": "quark",
            "global_quant_config": {"weight": _QUARK_WEIGHT},
            "exclude": ["lm_head"],
            "export": {"pack_method": "reorder", "weight_format": "real_quantized"},
        },
        _quark,
    ),
}
