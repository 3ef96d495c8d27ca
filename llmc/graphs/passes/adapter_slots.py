"""Makes room for adapters."""

import onnx_ir as ir

from llmc.core.adapter import Adapter
from llmc.core.errors import LlmcError
from llmc.core.options import BuildOptions


def add_adapter_slots(graph: ir.Graph, adapter: Adapter | None, options: BuildOptions) -> None:
    if options.adapter_slots:
        raise LlmcError("--adapter-slots is not implemented yet.")
