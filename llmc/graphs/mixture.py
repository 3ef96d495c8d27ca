"""A layer's experts as two matrices, from which Experts nodes are made and remade."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from llmc.base.errors import LlmcError
from llmc.format import graph as graphs
from llmc.format.graph import constant, graph_of
from llmc.ops import Experts, op_of
from llmc.weights.matrix import Matrix, join


@dataclass(frozen=True)
class Mixture:
    """Laid out as `Experts` describes."""

    up: Matrix
    down: Matrix

    def __call__(
        self, op: Experts, x: ir.Value, logits: ir.Value, before: ir.Node | None = None
    ) -> ir.Value:
        up, down = self.up, self.down
        if up.order is not None or down.order is not None:
            raise LlmcError(
                f"llmc cannot run {up.name} as {up.format}: experts need quantisation groups of "
                "neighbouring inputs (no act-order), and widths that are multiples of 16 "
                f"(here {up.inputs} and {down.inputs})."
            )
        if (up.format, up.data.dtype) != (down.format, down.data.dtype):
            raise LlmcError(f"{up.name} and {down.name} are stored in different formats; llmc needs one.")
        weights = [
            constant(graph_of(x), f"{matrix.name}.{part}", getattr(matrix, part))
            for part in ("data", "scale", "zero")
            for matrix in (up, down)
        ]
        op = replace(op, format=up.format, round_input=int(up.round_input))
        node = op.node(x, logits, *weights, before=before)
        node.meta["mixture"] = self
        node.name = f"{up.name}/{node.name}"
        return node.outputs[0]

    def share(self, start: int, stop: int) -> Mixture:
        """Every expert's inner columns from `start` to `stop`."""
        rows = np.arange(self.up.outputs).reshape(-1, self.down.inputs)[:, start:stop]
        up = self.up.take_rows(rows.reshape(-1), f"[{start}:{stop}]")
        return Mixture(up, self.down.take_columns(start, stop))


def stack(name: str, parts: Sequence[Matrix]) -> Matrix:
    """Matrices one below the other, as the single module `name`."""
    for part in parts:
        if part.order is not None:
            raise LlmcError(
                f"{part.name} is quantised with act-order, or in groups that are no multiple of 16. "
                "llmc runs experts with neither. Use --quantize on the unquantised checkpoint."
            )
        if not part.joins(parts[0]):
            raise LlmcError(f"{part.name} and {parts[0].name} differ in format; llmc needs one.")
    joined = join(parts)
    whole = Matrix.of(name, joined.data).origins[0]
    origin = replace(whole, shape=(joined.outputs, joined.inputs), columns=(0, joined.inputs))
    return replace(joined, name=name, origins=(origin,))


def mixtures(graph: ir.Graph) -> Iterator[tuple[ir.Node, Mixture]]:
    """Every Experts node, as the graph stands at the call."""
    return iter([(node, node.meta["mixture"]) for node in graph if "mixture" in node.meta])


def remix(node: ir.Node, mixture: Mixture) -> ir.Value:
    """Put an Experts node with other weights in a node's place."""
    op, (x, logits, *_) = op_of(node), graphs.inputs(node)
    assert isinstance(op, Experts)
    result = mixture(op, x, logits, node)
    graphs.replace(node.outputs, [result])
    return result
