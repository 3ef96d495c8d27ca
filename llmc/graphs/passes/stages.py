"""Pipeline parallelism."""

import onnx_ir as ir

from llmc.core.errors import LlmcError


def cut_stages(graph: ir.Graph, count: int) -> list[ir.Graph]:
    if count > 1:
        raise LlmcError("--pp is not implemented yet.")
    return [graph]
