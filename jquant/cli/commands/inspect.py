import dataclasses
import json
import math
import re

import jquant
from jquant.cli.options import Backend, Dtype, Json, Mesh, Model, Quantize, Revision


def inspect(
    model: Model,
    quantize: Quantize = None,
    dtype: Dtype = None,
    backend: Backend = "auto",
    mesh: Mesh = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Show each layer's format, size and kernel, and its place on a mesh."""
    loaded = jquant.load(model, quantize=quantize, dtype=dtype, backend=backend, mesh=mesh, revision=revision)
    reports = sorted(jquant.inspect(loaded), key=lambda report: _natural_order(report.path))
    weights, size = sum(math.prod(report.shape) for report in reports), sum(report.bytes for report in reports)
    summary: dict[str, object] = {
        "family": loaded.origin.family,
        "backend": loaded.backend,
        "dtype": str(loaded.dtype),
        "weights": weights,
        "bytes": size,
        "bits_per_weight": 8 * size / weights,
    }
    if loaded.mesh is not None:
        summary |= {"mesh": dict(loaded.mesh.shape), "device_bytes": sum(report.device_bytes for report in reports)}
    if as_json:
        print(json.dumps(summary | {"layers": [dataclasses.asdict(report) for report in reports]}))
        return
    rows = [["layer", "shape", "format", "bits", "bytes", "kernel"]]
    for report in reports:
        kernels = "; ".join(dict.fromkeys(f"{choice.kernel} ({choice.reason})" for choice in report.kernels))
        shape, formats = "x".join(map(str, report.shape)), " + ".join(report.formats)
        rows.append([report.path, shape, formats, f"{report.bits_per_weight:.2f}", f"{report.bytes:,}", kernels])
    if loaded.mesh is not None:
        for row, cell in zip(rows, ["placement", *(str(report.placement) for report in reports)], strict=True):
            row.insert(-1, cell)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(f"{cell:{side}{n}}" for cell, side, n in zip(row, "<<<>><<", widths, strict=False)).rstrip())
    print(
        "{family} on {backend} in {dtype}: {weights:,} weights, {bytes:,} bytes, "
        "{bits_per_weight:.2f} bits per weight".format_map(summary)
    )
    if loaded.mesh is not None:
        axes = ",".join(f"{name}={size}" for name, size in loaded.mesh.shape.items())
        print(f"{summary['device_bytes']:,} bytes on each device of {axes}")


def _natural_order(path: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(6), path)
