"""A mixture of experts: each token passes through the few gated MLPs that its router chooses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnx_ir import Value

from llmc.ops.base import Op, Spec
from llmc.ops.emitter import Lowering
from llmc.ops.experts.lowering import mix
from llmc.ops.experts.settings import Routed

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Experts(Routed, Op):
    """The sum of `weight * down(function(gate(x)) * factor(x))` over a token's `top_k` largest logits.

    Ties go to the lower expert. The weights are the softmax of all logits, or with `normalize` of the
    chosen ones. `up` and `down` are each a `Matrix` with no `order`, in which one expert's rows follow
    another's. An expert's rows in `up` are its gate's and then its factor's.

    Inputs: x, logits, then the data, the scales and the zero points, each of `up` and then of `down`.
    """

    def infer(self, x: Spec, logits: Spec, up: Spec, down: Spec, *rest: Spec | None) -> list[Spec]:
        return [x]

    def lower(self, b: Lowering, *inputs: Value) -> Sequence[Value]:
        return [mix(b, self, *inputs)]

    def scratch_bytes(self, x: Spec, logits: Spec, up: Spec, *rest: Spec | None) -> int:
        tokens, experts = logits.shape
        inner = up.shape[0] // (2 * experts)
        return sum(self.scratch_parts(tokens, experts, inner, x.shape[1], int(x.dtype.itemsize)))

    def launch(self, outputs: Sequence[Tensor], scratch: Tensor, *inputs: Tensor) -> None:
        from llmc.ops.experts.kernels import experts

        experts(self, outputs[0], scratch, *inputs)
