"""Plain and gated activations, and the soft cap of logits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnx_ir import Value

from llmc.ops.base import Op, Spec
from llmc.ops.emitter import Lowering
from llmc.ops.fp8 import row_outputs

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Activation(Op):
    """`function(x)`, times `up` where that is given."""

    function: str  # identity, silu, gelu, gelu_tanh, quick_gelu, relu, relu2, tanh or softcap
    cap: float = 0.0
    fp8: int = 0

    def infer(self, x: Spec, up: Spec | None = None) -> list[Spec]:
        return row_outputs(x, self.fp8)

    def lower(self, b: Lowering, x: Value, up: Value | None = None) -> Sequence[Value]:
        match self.function:
            case "identity":
                y = b.Identity(x)
            case "silu":
                y = b.Mul(x, b.Sigmoid(x))
            case "quick_gelu":
                y = b.Mul(x, b.Sigmoid(b.Mul(x, b.constant(1.702, x.dtype))))
            case "gelu" | "gelu_tanh":
                y = b.Gelu(x, approximate="none" if self.function == "gelu" else "tanh")
            case "relu":
                y = b.Relu(x)
            case "relu2":
                y = b.Mul(positive := b.Relu(x), positive)
            case "tanh":
                y = b.Tanh(x)
            case "softcap":
                cap = b.constant(self.cap, x.dtype)
                y = b.Mul(b.Tanh(b.Div(x, cap)), cap)
        return [y if up is None else b.Mul(y, up)]

    def launch(
        self, outputs: Sequence[Tensor], scratch: Tensor, x: Tensor, up: Tensor | None = None,
    ) -> None:  # fmt: skip
        from llmc.ops.activation.kernels import activation

        activation(outputs[0], outputs[1] if self.fp8 else None, x, up, self.function, self.cap)
