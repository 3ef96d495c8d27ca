"""A residual sum that no norm follows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnx_ir import Value

from llmc.ops.base import Op, Spec
from llmc.ops.emitter import Lowering

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Add(Op):
    def infer(self, x: Spec, y: Spec) -> list[Spec]:
        return [x]

    def lower(self, b: Lowering, x: Value, y: Value) -> Sequence[Value]:
        return [b.Add(x, y)]

    def launch(self, outputs: Sequence[Tensor], scratch: Tensor, x: Tensor, y: Tensor) -> None:
        import torch

        torch.add(x, y, out=outputs[0])
