"""Merges an adapter into the weights."""

import onnx_ir as ir

from llmc.core.adapter import Adapter
from llmc.core.errors import LlmcError
from llmc.core.options import BuildOptions


def merge_adapter(graph: ir.Graph, adapter: Adapter | None, options: BuildOptions) -> None:
    if adapter:
        raise LlmcError("--lora is not implemented yet.")
