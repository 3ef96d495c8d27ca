"""Lays an adapter out for a graph's slots."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from llmc.core.errors import LlmcError
from llmc.core.weights import Array


def slot_contents(graph: ir.Graph, folder: Path) -> Iterator[tuple[str, Array]]:
    """For each `adapter.` input of the graph, its name and what one slot of it is to hold, in float32."""
    raise LlmcError("Adapters are not implemented yet.")
