"""Tensor parallelism."""

import onnx_ir as ir

from llmc.core.errors import LlmcError


def shard(graph: ir.Graph, index: int, count: int) -> ir.Graph:
    if count > 1:
        raise LlmcError("--tp is not implemented yet.")
    return graph
