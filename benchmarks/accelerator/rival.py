"""PyTorch's int4 kernel, tinygemm, on the same four matmuls."""

import importlib.util
from typing import Any

from benchmarks.accelerator.weights import ROTATED_BYTES, Llama
from benchmarks.accelerator.workers import Result, Turn
from jquant_kernels import resolve_backend, timing

_GROUP_SIZE = 128


def time_torch_block(model: Llama, rows: int, turn: Turn) -> Result:
    if importlib.util.find_spec("torch") is None:
        return {"declined": "PyTorch is not installed"}
    import torch

    on_gpu = resolve_backend("auto") != "cpu"
    if on_gpu and not torch.cuda.is_available():
        return {"declined": "PyTorch sees no GPU"}
    device = "cuda" if on_gpu else "cpu"

    def random_weight(outputs: int, inputs: int) -> tuple[Any, Any]:
        groups = (torch.rand(inputs // _GROUP_SIZE, outputs, 2, device=device) / 100).bfloat16()
        if on_gpu:
            pairs = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=device)
            return torch._convert_weight_to_int4pack(pairs, 8), groups
        codes = torch.randint(16, (outputs, inputs), dtype=torch.int32)
        return torch._convert_weight_to_int4pack_for_cpu(codes, 1), groups

    copies = [[random_weight(*shape) for shape in model.matrices]]
    size = sum(leaf.nbytes for weight in copies[0] for leaf in weight)
    more = timing.copies_needed(size, ROTATED_BYTES) - 1
    copies += [[random_weight(*shape) for shape in model.matrices] for _ in range(more)]
    inputs = [torch.randn(rows, shape[1], dtype=torch.bfloat16, device=device) for shape in model.matrices]
    multiply = torch._weight_int4pack_mm if on_gpu else torch._weight_int4pack_mm_for_cpu
    rotation = copies * timing.passes()

    def rotate() -> None:
        for weights in rotation:
            for x, (codes, groups) in zip(inputs, weights, strict=True):
                multiply(x, codes, _GROUP_SIZE, groups)

    rotate()
    if on_gpu:
        # A CUDA graph spares PyTorch its launch overhead, as one compiled program does JAX.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            rotate()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    with turn.quiet():
        return {"seconds": timing.seconds(replay if on_gpu else rotate) / len(rotation), "bytes": size}
