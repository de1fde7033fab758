"""Writers of each quantized format that share no code with the decoders. They draw random codes, so all are used."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Callable

import ml_dtypes
import numpy as np

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@dataclasses.dataclass
class Packed:
    """A layer's tensors by suffix, the weight that they stand for, and what is done to its input and output."""

    tensors: dict
    weight: np.ndarray
    inputs: Callable | None = None
    outputs: Callable | None = None


@dataclasses.dataclass(frozen=True)
class Packer:
    """`config` is the quantization_config, or for quanto each layer's entry in the map."""

    config: dict
    pack: Callable

    def __call__(self, name, rows, columns):
        return self.pack(np.random.default_rng(zlib.crc32(name.encode())), rows, columns)


def words(fields, bits):
    """Each row as int32 words, with its first field in the lowest bits."""
    binary = (fields[..., None].astype(np.int64) >> np.arange(bits) & 1).reshape(len(fields), -1)
    binary = np.pad(binary, ((0, 0), (0, -binary.shape[1] % 32))).reshape(len(fields), -1, 32)
    return (binary << np.arange(32)).sum(-1).astype(np.uint32).view(np.int32)


def awq_words(fields):
    return words(fields.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(fields.shape), 4)


def integers(rng, rows, columns, bits, size, *, symmetric=False, shuffled=False, dtype=np.float16):
    """Unsigned codes, zeros and scales for each group, each column's group, and the weight."""
    groups = np.arange(columns) // (columns if size == -1 else size)
    groups = rng.permutation(groups) if shuffled else groups
    shape = (rows, groups.max() + 1)
    codes = rng.integers(2**bits, size=(rows, columns))
    zero = np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(2**bits, size=shape)
    scale = (rng.uniform(1.5, 3, shape) / 2**bits / columns**0.5).astype(dtype)
    weight = (codes - zero[:, groups]).astype(np.float32) * scale[:, groups].astype(np.float32)
    return codes, zero, scale, groups, weight


def floats(rng, rows, columns, block, dtype=E4M3):
    codes = np.clip(rng.normal(size=(rows, columns)) * 100, -448, 448).astype(dtype)
    block = block[0] or rows, block[1] or columns
    scale = rng.uniform(0.5, 1.5, (-(-rows // block[0]), -(-columns // block[1]))) / 100 / columns**0.5
    scale = scale.astype(np.float32)
    return codes, scale, codes.astype(np.float32) * np.kron(scale, np.ones(block, np.float32))[:rows, :columns]


def to_integers(x, scale, zero=0, low=-128, high=127):
    return ((np.clip(np.rint(x / scale) + zero, low, high) - zero) * scale).astype(np.float32)


def to_fp8(x, scale):
    return np.clip(x / scale, -448, 448).astype(E4M3).astype(np.float32) * scale


def by_groups(x, size, function):
    return np.concatenate([function(x[..., start : start + size]) for start in range(0, x.shape[-1], size)], -1)


def absmax(x):
    return np.abs(x).max(-1, keepdims=True)


def asymmetric_tokens(x):
    low, high = np.minimum(x.min(-1, keepdims=True), 0), np.maximum(x.max(-1, keepdims=True), 0)
    scale = (high - low) / np.float32(255)
    return to_integers(x, scale, np.rint(-128 - low / scale))


def microscaled(x):
    fraction, exponent = np.frexp(absmax(x))
    scale = np.exp2(exponent - 3 + (fraction >= 0.875)).astype(np.float32)
    return np.clip(x / scale, -6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32) * scale


def gptq(bits, size, *, version=1, symmetric=False, shuffled=False, g_idx=True):
    def pack(rng, rows, columns):
        codes, zero, scale, groups, weight = integers(
            rng, rows, columns, bits, size, symmetric=symmetric, shuffled=shuffled
        )
        zeros = words(zero.T, bits)
        if version == 1 and bits == 3:
            zeros = words((zero.T - 1) % 8, 3)
        elif version == 1:
            zeros = zeros - words(np.ones((1, 32 // bits)), bits)
        tensors = {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scale.T}
        return Packed(tensors | ({"g_idx": groups.astype(np.int32)} if g_idx else {}), weight)

    label = {1: "gptq", 2: "gptq_v2"}[version]
    config = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": shuffled, "checkpoint_format": label}
    return Packer({"quant_method": "gptq", **config}, pack)


def awq(version, size):
    def pack(rng, rows, columns):
        codes, zero, scale, _, weight = integers(rng, rows, columns, 4, size)
        if version.lower() == "gemm":
            return Packed({"qweight": awq_words(codes.T), "qzeros": awq_words(zero.T), "scales": scale.T}, weight)
        padding = ((0, 0), (0, -zero.shape[1] % {32: 32, 64: 16}.get(size, 8)))
        zeros, scales = words(np.pad(zero, padding), 4), np.pad(scale, padding)
        return Packed({"qweight": words(codes, 4), "qzeros": zeros, "scales": scales}, weight)

    return Packer({"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": version}, pack)


def quanto(weights, activations="none", *, zero_point=False):
    def pack(rng, rows, columns):
        if weights == "qint8":
            codes, _, scale, _, weight = integers(rng, rows, columns, 8, -1, symmetric=True, dtype=np.float32)
            tensors = {"weight._data": (codes - 128).astype(np.int8), "weight._scale": scale}
        elif "float" in weights:
            codes, scale, weight = floats(rng, rows, columns, (1, None), E5M2 if "e5m2" in weights else E4M3)
            tensors = {"weight._data": codes, "weight._scale": scale}
        else:
            bits, size = int(weights[-1]), 32
            codes, shift, scale, _, weight = integers(rng, rows * columns // size, size, bits, -1, dtype=np.float32)
            if not zero_point:
                shift = (scale * rng.uniform(0.4, 0.6, scale.shape) * 2**bits).astype(np.float32)
                weight = codes.astype(np.float32) * scale - shift
            far_apart = np.pad(codes, ((0, -len(codes) % (8 // bits)), (0, 0))).reshape(8 // bits, -1, size)
            data = sum(part << bits * index for index, part in enumerate(far_apart)).astype(np.uint8)
            shift = shift.astype(np.uint8) if zero_point else shift
            tensors = {"weight._data._data": data, "weight._scale": scale, "weight._shift": shift}
        scales = np.ones(2, np.float32) if activations == "none" else rng.uniform(0.1, 0.2, 2).astype(np.float32)
        tensors |= {"input_scale": scales[0], "output_scale": scales[1]}
        roundings = [functools.partial(to_integers, scale=scale) for scale in scales if activations != "none"]
        return Packed(tensors, weight.reshape(rows, columns), *roundings)

    return Packer({"weights": weights, "activations": activations}, pack)


def quark(dtype, size, *, method="reorder", activations=None):
    def pack(rng, rows, columns):
        if dtype == "fp4":
            codes, exponents = rng.integers(16, size=(rows, columns)), rng.integers(121, 124, (rows, columns // 32))
            tensors = {"weight": words(codes, 4).view(np.uint8), "weight_scale": exponents.astype(np.uint8)}
            weight = E2M1[codes] * np.exp2(exponents - 127).repeat(32, 1).astype(np.float32)
            return Packed(tensors, weight, functools.partial(by_groups, size=32, function=microscaled))
        if dtype == "fp8_e4m3":
            codes, scale, weight = floats(rng, rows, columns, (1, None))
            return Packed({"weight": codes, "weight_scale": scale[:, 0]}, weight)
        bits = int(dtype[-1])
        codes, zero, scale, _, weight = integers(rng, rows, columns, bits, size or -1, dtype=np.float32)

        def store(unsigned):
            values = unsigned if dtype[0] == "u" else unsigned - 2 ** (bits - 1)
            if bits == 8:
                return values.astype(dtype)
            return awq_words(values & 15) if method == "reorder" else words(values & 15, 4)

        tensors = {"weight": store(codes.T), "weight_scale": scale.T, "weight_zero_point": store(zero.T)}
        if size is None:
            tensors = {"weight": store(codes), "weight_scale": scale[:, 0], "weight_zero_point": store(zero.T)[0]}
        if activations is None:
            return Packed(tensors, weight)
        roundings = []
        for side in ("input", "output"):
            step, point = np.float32(rng.uniform(0.1, 0.2)), np.uint8(rng.integers(20, 40))
            tensors |= {f"{side}_scale": step, f"{side}_zero_point": point}
            roundings.append(functools.partial(to_integers, scale=step, zero=float(point), low=0, high=255))
        return Packed(tensors, weight, *roundings)

    scheme = (
        {"qscheme": "per_group", "ch_axis": -1, "group_size": size}
        if size
        else {"qscheme": "per_channel", "ch_axis": 0}
    )
    layer = {"weight": {"dtype": dtype, "is_dynamic": False, **scheme}}
    if dtype == "fp4":
        layer["weight"] |= {"scale_format": "e8m0", "scale_calculation_mode": "even"}
        layer["input_tensors"] = layer["weight"] | {"is_dynamic": True}
    if activations:
        static = {"dtype": activations, "qscheme": "per_tensor", "is_dynamic": False, "symmetric": False}
        layer |= {"input_tensors": static, "output_tensors": static}
    export = {"pack_method": method, "weight_format": "real_quantized"}
    return Packer({"quant_method": "quark", "global_quant_config": layer, "export": export}, pack)


def compressed(bits, size, *, packed=True, symmetric=True, shuffled=False, tokens=None):
    def pack(rng, rows, columns):
        options = {"symmetric": symmetric, "shuffled": shuffled, "dtype": ml_dtypes.bfloat16}
        codes, zero, scale, groups, weight = integers(rng, rows, columns, bits, size, **options)
        tensors = {"weight_scale": scale}
        if packed:
            tensors |= {"weight_packed": words(codes, bits), "weight_shape": np.array([rows, columns])}
        else:
            tensors["weight"] = (codes - 2 ** (bits - 1)).astype(np.int8)
        if not symmetric:
            tensors["weight_zero_point"] = words(zero.T, bits).T if packed else (zero - 2 ** (bits - 1)).astype(np.int8)
        if shuffled:
            tensors["weight_g_idx"] = groups.astype(np.int32)
        rules = {"symmetric": lambda x: to_integers(x, absmax(x) / np.float32(127.5)), "asymmetric": asymmetric_tokens}
        return Packed(tensors, weight, rules.get(tokens))

    scheme = {"strategy": "channel"} if size == -1 else {"strategy": "group", "group_size": size}
    group = {"weights": {"num_bits": bits, "type": "int", "symmetric": symmetric, **scheme}}
    if tokens:
        group["input_activations"] = {"strategy": "token", "dynamic": True, "symmetric": tokens == "symmetric"}
    return Packer(_compressed_config("pack-quantized" if packed else "int-quantized", group), pack)


def compressed_fp8():
    def pack(rng, rows, columns):
        codes, scale, weight = floats(rng, rows, columns, (None, None))
        step = rng.uniform(0.01, 0.03, 1).astype(np.float32)
        tensors = {"weight": codes, "weight_scale": scale[0], "input_scale": step}
        return Packed(tensors, weight, functools.partial(to_fp8, scale=step))

    spec = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    return Packer(_compressed_config("float-quantized", {"weights": spec, "input_activations": spec}), pack)


def _compressed_config(layout, group):
    groups = {"group_0": {"targets": ["Linear"], **group}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


def fp8_blocks(block, *, exponents=False):
    def round_group(x):
        scale = absmax(x) / np.float32(448)
        return to_fp8(x, np.exp2(np.ceil(np.log2(scale))) if exponents else scale)

    def pack(rng, rows, columns):
        codes, scale, weight = floats(rng, rows, columns, block)
        if exponents:
            scale = np.exp2(np.rint(np.log2(scale)))
            weight = codes.astype(np.float32) * np.kron(scale, np.ones(block, np.float32))[:rows, :columns]
        tensors = {"weight": codes, "weight_scale_inv": scale.astype(ml_dtypes.float8_e8m0fnu) if exponents else scale}
        return Packed(tensors, weight, functools.partial(by_groups, size=block[1], function=round_group))

    return Packer(
        {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": "ue8m0" if exponents else "float"}, pack
    )


def bitsandbytes(*, nested=False):
    table = np.linspace(-1, 1, 16, dtype=np.float32) ** 3

    def pack(rng, rows, columns):
        codes, count = rng.integers(16, size=rows * columns), -(-rows * columns // 64)
        scale = (rng.uniform(1, 3, count) / columns**0.5).astype(np.float32)
        state, tensors = {"shape": [rows, columns], "blocksize": 64}, {"weight.absmax": scale}
        if nested:
            levels, picks = np.linspace(-1, 1, 256, dtype=np.float32), rng.integers(256, size=count, dtype=np.uint8)
            outer = rng.uniform(0.02, 0.05, -(-count // 16)).astype(np.float32)
            scale = levels[picks] * outer.repeat(16)[:count] + np.float32(0.25)
            state |= {"nested_blocksize": 16, "nested_offset": 0.25}
            tensors = {"weight.absmax": picks, "weight.nested_absmax": outer, "weight.nested_quant_map": levels}
        tensors |= {
            "weight": (codes[0::2] * 16 + codes[1::2]).astype(np.uint8)[:, None],
            "weight.quant_map": table,
            "weight.quant_state.bitsandbytes__nf4": np.frombuffer(json.dumps(state).encode(), np.uint8),
        }
        return Packed(tensors, (table[codes] * scale.repeat(64)[: len(codes)]).reshape(rows, columns))

    return Packer({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, pack)


PACKERS = {
    "gptq2": gptq(2, 32),
    "gptq3": gptq(3, 32),
    "gptq3-v2-ordered": gptq(3, 32, version=2, shuffled=True),
    "gptq4-ordered": gptq(4, 32, shuffled=True),
    "gptq4-short-group": gptq(4, 64, shuffled=True),
    "gptq4-symmetric": gptq(4, 32, symmetric=True, g_idx=False),
    "gptq8-rows": gptq(8, -1),
    "awq-gemm": awq("GEMM", 32),
    "awq-gemv": awq("gemv", 32),
    "awq-gemv-rows": awq("gemv", 128),
    "quanto2": quanto("qint2"),
    "quanto4": quanto("qint4"),
    "quanto4-points": quanto("qint4", zero_point=True),
    "quanto-e5m2": quanto("qfloat8_e5m2"),
    "quanto-w8a8": quanto("qint8", "qint8"),
    **{
        f"quark-{kind}-{way}": quark(kind, 32, method=way) for kind in ("int4", "uint4") for way in ("order", "reorder")
    },
    "quark-int4-rows": quark("int4", None),
    "quark-uint8-groups": quark("uint8", 32),
    "quark-w8a8": quark("int8", None, activations="uint8"),
    "quark-fp8": quark("fp8_e4m3", None),
    "quark-mxfp4": quark("fp4", 32),
    "compressed4": compressed(4, 32),
    "compressed4-ordered": compressed(4, 32, symmetric=False, shuffled=True),
    "compressed8-packed": compressed(8, -1),
    "compressed-w8a8": compressed(8, -1, packed=False, tokens="symmetric"),
    "compressed-w4a8": compressed(4, 32, packed=False, symmetric=False, tokens="asymmetric"),
    "compressed-fp8": compressed_fp8(),
    "fp8-blocks": fp8_blocks((40, 64)),
    "fp8-exponents": fp8_blocks((64, 64), exponents=True),
    "nf4": bitsandbytes(),
    "nf4-nested": bitsandbytes(nested=True),
}
