"""Rewrites llmc ops as ONNX that ONNX Runtime or TensorRT can run."""

from collections.abc import Callable

import onnx_ir as ir

from llmc.format.graph import DOMAIN, prune, replace
from llmc.ops.base import Op, Spec, op_of
from llmc.ops.emitter import Lowering


def lower(graph: ir.Graph, dialect: str, keep: Callable[[Op], bool] = lambda op: False) -> None:
    """Replace every llmc op that is not to be kept."""
    b = Lowering(graph, dialect)
    # Set aside, since replacing one output searches all of them, and every layer has one.
    outputs = list(graph.outputs)
    graph.outputs.clear()
    successors: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        if node.domain != DOMAIN or keep(op := op_of(node)):
            continue
        b.source = node
        results = op.lower(b, *node.inputs)
        for old, new in zip(node.outputs, results, strict=True):
            new.dtype, new.shape = Spec.of(old).dtype, new.shape or old.shape
        replace(node.outputs, results)
        successors.update(zip(node.outputs, results, strict=True))
    graph.outputs.extend(successors.get(value, value) for value in outputs)
    prune(graph)
