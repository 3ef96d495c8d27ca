"""RMSNorm and LayerNorm, alone or fused with the residual sum before them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnx_ir import DataType, Value

from llmc.format.graph import width
from llmc.ops.base import Op, Spec
from llmc.ops.emitter import Lowering
from llmc.ops.fp8 import row_outputs

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Norm(Op):
    """Normalises each run of `len(weight)` columns, so it serves q and k heads too. Weights are float32."""

    kind: str  # "rms" or "layer"
    eps: float
    fp8: int = 0

    def infer(self, x: Spec, weight: Spec, bias: Spec | None = None) -> list[Spec]:
        return row_outputs(x, self.fp8)

    def lower(self, b: Lowering, x: Value, weight: Value, bias: Value | None = None) -> Sequence[Value]:
        y = b.cast(x, DataType.FLOAT)
        per_head = width(weight) != width(x)
        if per_head:
            y = b.Reshape(y, [-1, width(weight)])
        if self.kind == "rms":
            y = b.RMSNormalization(y, weight, epsilon=self.eps)
        else:
            y = b.LayerNormalization(y, weight, bias, epsilon=self.eps)
        if per_head:
            y = b.Reshape(y, [-1, width(x)])
        y.dtype = DataType.FLOAT
        return [b.cast(y, x.dtype)]

    def launch(
        self,
        outputs: Sequence[Tensor],
        scratch: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
    ) -> None:
        from llmc.ops.norm.kernels import norm

        norm(outputs[0], outputs[1] if self.fp8 else None, None, x, None, weight, bias, self.kind, self.eps)


@dataclass(frozen=True)
class AddNorm(Op):
    """Gives `Norm(x + residual)` and, last, `x + residual`."""

    kind: str
    eps: float
    fp8: int = 0

    def infer(self, x: Spec, residual: Spec, weight: Spec, bias: Spec | None = None) -> list[Spec]:
        return [*row_outputs(x, self.fp8), x]

    def lower(
        self, b: Lowering, x: Value, residual: Value, weight: Value, bias: Value | None = None
    ) -> Sequence[Value]:
        if b.dialect == "onnxruntime" and self.kind == "rms" and x.dtype == DataType.FLOAT:
            settings = {"epsilon": self.eps, "domain": "com.microsoft", "outputs": 4}
            y, *statistics, total = b.SkipSimplifiedLayerNormalization(x, residual, weight, **settings)
            for unwanted in statistics:
                unwanted.name = ""
            return [y, total]
        total = b.Add(x, residual)
        total.dtype, total.shape = x.dtype, x.shape
        return [*Norm(self.kind, self.eps).lower(b, total, weight, bias), total]

    def launch(
        self,
        outputs: Sequence[Tensor],
        scratch: Tensor,
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
    ) -> None:
        from llmc.ops.norm.kernels import norm

        scales = outputs[1] if self.fp8 else None
        norm(outputs[0], scales, outputs[-1], x, residual, weight, bias, self.kind, self.eps)
