"""Quantises weights."""

import onnx_ir as ir

from llmc.core.errors import LlmcError
from llmc.core.options import BuildOptions


def quantize(graph: ir.Graph, options: BuildOptions) -> None:
    if options.quantize:
        raise LlmcError("--quantize is not implemented yet.")
