"""Joins Linears that read the same input, so that q, k and v, or gate and up, are one product."""

import onnx_ir as ir

from llmc.format.graph import inputs, prune, replace
from llmc.graphs.projection import Projection, projections
from llmc.ops import Split
from llmc.weights.matrix import join
from llmc.weights.recipes import concat


def pack(graph: ir.Graph) -> None:
    siblings: dict[ir.Value, list[tuple[ir.Node, Projection]]] = {}
    for node, projection in projections(graph):
        if projection.role == "column":
            siblings.setdefault(inputs(node)[0], []).append((node, projection))
    for x, group in siblings.items():
        nodes, parts = zip(*group, strict=True)
        first = parts[0]
        alike = all(first.matrix.joins(part.matrix) and bool(first.bias) == bool(part.bias) for part in parts)
        if len(parts) > 1 and alike:
            bias = first.bias and concat([part.bias for part in parts])
            packed = Projection(join([part.matrix for part in parts]), bias, "column")(x, nodes[0])
            split = Split(tuple(part.matrix.outputs for part in parts)).node(packed, before=nodes[0])
            replace([node.outputs[0] for node in nodes], split.outputs)
    prune(graph)
