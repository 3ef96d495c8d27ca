"""A mixture of experts: each token passes through the few gated MLPs that its router chooses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from onnx_ir import Value

from llmc.ops.base import Op, Spec
from llmc.ops.experts.lowering import mix
from llmc.ops.lowering import Lowering

if TYPE_CHECKING:
    from torch import Tensor

MAX_EXPERTS = 1024
MAX_TOP_K = 32


@dataclass(frozen=True)
class Experts(Op):
    """The sum of `weight * down(function(gate(x)) * factor(x))` over a token's `top_k` largest logits.

    Ties go to the lower expert. The weights are the softmax of all logits, or with `normalize` of the chosen ones.
    `up` and `down` are each a `Matrix` with no `order`, in which one expert's rows follow another's. An expert's
    rows in `up` are its gate's and then its factor's.

    Inputs: x, logits, then the data, the scales and the zero points, each of `up` and then of `down`.
    """

    top_k: int
    normalize: int
    function: str
    format: str = "dense"
    round_input: int = 0

    def infer(self, x: Spec, logits: Spec, up: Spec, down: Spec, *rest: Spec | None) -> list[Spec]:
        return [x]

    def lower(self, b: Lowering, *inputs: Value) -> Sequence[Value]:
        return [mix(b, self, *inputs)]

    def scratch_parts(self, tokens: int, experts: int, inner: int, hidden: int, element_bytes: int) -> list[int]:
        """Bytes for the choices, their weights, each expert's count and list of them, and the two products."""
        choices = tokens * self.top_k
        sizes = [4 * choices, 4 * choices, 4 * experts, 4 * experts * tokens]
        sizes += [choices * inner * element_bytes, choices * hidden * element_bytes]
        return [size + -size % 256 for size in sizes]

    def scratch_bytes(self, x: Spec, logits: Spec, up: Spec, *rest: Spec | None) -> int:
        tokens, experts = logits.shape
        inner = up.shape[0] // (2 * experts)
        return sum(self.scratch_parts(tokens, experts, inner, x.shape[1], int(x.dtype.itemsize)))

    def launch(self, outputs: Sequence[Tensor], scratch: Tensor, *inputs: Tensor) -> None:
        from llmc.ops.experts.kernels import experts

        experts(self, outputs[0], scratch, *inputs)
