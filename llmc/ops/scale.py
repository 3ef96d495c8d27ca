"""Multiplication by a number."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnx_ir import DataType, Value

from llmc.ops.base import Op, Spec
from llmc.ops.emitter import Lowering

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Scale(Op):
    """`x * factor`. The factor keeps its float32 precision, whatever the dtype."""

    factor: float

    def infer(self, x: Spec) -> list[Spec]:
        return [x]

    def lower(self, b: Lowering, x: Value) -> Sequence[Value]:
        y = b.Mul(b.cast(x, DataType.FLOAT), b.constant(self.factor, DataType.FLOAT))
        y.dtype = DataType.FLOAT
        return [b.cast(y, x.dtype)]

    def launch(self, outputs: Sequence[Tensor], scratch: Tensor, x: Tensor) -> None:
        import torch

        torch.mul(x, self.factor, out=outputs[0])
