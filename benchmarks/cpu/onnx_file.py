"""Writes a BERT checkpoint as onnxruntime's fused operators, and has onnxruntime quantize it.

Its optimizer aims at this graph, but finds the fusions only in exports from some versions of transformers.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cpu.contest import Setting
from benchmarks.cpu.files import checkpoint, folder_for, kept


def onnx_files(model: str, setting: Setting) -> Path:
    def write(folder: Path) -> None:
        import onnx
        from onnxruntime import quantization

        folder.mkdir()
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(
            _graph(checkpoint(model)),
            folder / "model.onnx",
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=True,
            extra_options=options,
        )
        shutil.copyfile(checkpoint(model) / "tokenizer.json", folder / "tokenizer.json")

    return kept(folder_for(model, setting) / "onnxruntime-int8", write)


def _graph(source: Path) -> Any:
    import onnx
    import safetensors.numpy
    from onnx import helper

    config = json.loads((source / "config.json").read_text())
    tensors = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): tensor
        for name, tensor in safetensors.numpy.load_file(source / "model.safetensors").items()
    }
    nodes: list[Any] = []
    constants: list[Any] = []

    def constant(array: np.ndarray) -> str:
        constants.append(onnx.numpy_helper.from_array(np.ascontiguousarray(array), f"constant{len(constants)}"))
        return constants[-1].name

    def node(kind: str, *inputs: str | np.ndarray, also: tuple[str, ...] = (), **attributes: Any) -> str:
        names = [constant(value) if isinstance(value, np.ndarray) else value for value in inputs]
        output, domain = f"value{len(nodes)}", "" if kind == "MatMul" else "com.microsoft"
        nodes.append(helper.make_node(kind, names, [output, *also], output, domain=domain, **attributes))
        return output

    def norm(name: str) -> list[np.ndarray]:
        return [tensors[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias")]

    def add_and_norm(name: str, x: str, skip: str) -> str:
        x = node("MatMul", x, tensors[f"{name}.dense.weight"].T)
        return node("SkipLayerNormalization", x, skip, *norm(name), tensors[f"{name}.dense.bias"], epsilon=epsilon)

    epsilon = config["layer_norm_eps"]
    tables = [tensors[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")]
    inputs: list[str | np.ndarray] = ["ids", "types", *tables, *norm("embeddings"), "mask"]
    x = node("EmbedLayerNormalization", *inputs, also=("lengths",), epsilon=epsilon)
    for block in (f"encoder.layer.{index}" for index in range(config["num_hidden_layers"])):
        weight, bias = (
            np.concatenate([tensors[f"{block}.attention.self.{name}.{part}"] for name in ("query", "key", "value")])
            for part in ("weight", "bias")
        )
        mixed = node("Attention", x, weight.T, bias, "lengths", num_heads=config["num_attention_heads"])
        x = add_and_norm(f"{block}.attention.output", mixed, x)
        hidden = node("MatMul", x, tensors[f"{block}.intermediate.dense.weight"].T)
        x = add_and_norm(f"{block}.output", node("BiasGelu", hidden, tensors[f"{block}.intermediate.dense.bias"]), x)
    given = [helper.make_tensor_value_info(n, onnx.TensorProto.INT32, ["B", "T"]) for n in ("ids", "types", "mask")]
    states = helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["B", "T", config["hidden_size"]])
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "bert", given, [states], constants)
    return helper.make_model(graph, opset_imports=versions, ir_version=10)
