"""The product of activations and a `Matrix`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnx_ir import Value

from llmc.ops.base import Op, Spec
from llmc.ops.linear.lowering import product
from llmc.ops.lowering import Lowering

if TYPE_CHECKING:
    from torch import Tensor

# Quantised weights are widened this many at a time for cuBLAS, once a batch is too large for our kernels.
WIDENED_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Linear(Op):
    """`x @ matrix.T + bias`. The attributes and the last three inputs are those of `Matrix`."""

    format: str = "dense"
    round_input: int = 0

    def infer(self, x: Spec, data: Spec, *rest: Spec | None) -> list[Spec]:
        return [Spec((x.shape[0], data.shape[0]), x.dtype)]

    def lower(self, b: Lowering, x: Value, data: Value, *rest: Value | None) -> Sequence[Value]:
        return [product(b, self, x, data, *rest)]

    def scratch_bytes(self, x: Spec, data: Spec, *rest: Spec | None) -> int:
        elements = 0 if self.format == "dense" else min(data.shape[0] * x.shape[1], WIDENED_ELEMENTS)
        return int(elements * x.dtype.itemsize)

    def launch(self, outputs: Sequence[Tensor], scratch: Tensor, x: Tensor, *weights: Tensor | None) -> None:
        from llmc.ops.linear.kernels import linear

        linear(self.format, outputs[0], scratch, x, *weights)
