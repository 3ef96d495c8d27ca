"""Merges an adapter into the weights."""

import json
from dataclasses import replace
from functools import lru_cache

import numpy as np
import onnx_ir as ir

from llmc.format.graph import prune
from llmc.format.options import BuildOptions
from llmc.graphs.projection import projections, reproject
from llmc.lora.adapter import Adapter, Factors, short
from llmc.weights.matrix import Matrix
from llmc.weights.recipes import DTYPES, Array, Weight, cast

UNMERGED = "unmerged_modules"

# A matrix is written in many runs of rows, a few at a time.
_read = lru_cache(maxsize=4)(Factors.read)


def merge_adapter(graph: ir.Graph, adapter: Adapter | None, options: BuildOptions) -> None:
    """Rounding again would lose much of the change to a quantised matrix, so those are left to a Lora op."""
    if adapter is None:
        return
    origins = [projection.matrix.origins[0] for _, projection in projections(graph)]
    factors = adapter.fit({short(origin.module): origin.shape for origin in origins})
    unmerged = set()
    for node, projection in projections(graph):
        module = short(projection.matrix.origins[0].module)
        if module in factors and projection.matrix.format == "dense":
            merged = _merged(projection.matrix, factors[module], DTYPES[options.dtype])
            reproject(node, replace(projection, matrix=merged))
        elif module in factors:
            unmerged.add(module)
    graph.metadata_props[UNMERGED] = json.dumps(sorted(unmerged))
    prune(graph)


def _merged(matrix: Matrix, factors: Factors, dtype: np.dtype) -> Matrix:
    """In the engine's dtype: a narrower type that the checkpoint had would round the change away."""
    (origin,), base = matrix.origins, matrix.data

    def rows(start: int, stop: int) -> Array:
        left, right = _read(factors)
        change = left[origin.rows[start:stop]] @ right[:, slice(*origin.columns)]
        return cast(base.rows(start, stop).astype(np.float32) + change, dtype)

    # A tied head is named after the table, and parts ways with it here.
    name = matrix.name if matrix.name.startswith(origin.module) else origin.module
    return replace(matrix, name=f"{name}:merged", data=Weight(base.shape, dtype, rows))
