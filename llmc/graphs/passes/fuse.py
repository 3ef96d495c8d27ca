"""Fuses each residual sum with the norm of whole rows that follows it."""

import onnx_ir as ir

from llmc.format.graph import inputs, prune, replace, width
from llmc.ops import AddNorm, Norm, op_of


def fuse(graph: ir.Graph) -> None:
    for node in list(graph):
        op = op_of(node)
        if isinstance(op, Norm):
            total, *weights = inputs(node)
            adder = total.producer()
            per_head = width(weights[0]) != width(total)
            if adder is not None and adder.op_type == "Add" and not per_head:
                residual, x = inputs(adder)
                fused = AddNorm(op.kind, op.eps).node(x, residual, *weights, before=adder)
                replace([node.outputs[0], total], fused.outputs)
    prune(graph)
