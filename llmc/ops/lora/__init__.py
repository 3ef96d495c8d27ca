"""Adds each token's own low-rank adapter to the result of a Linear or an Embed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from onnx_ir import DataType, Value

from llmc.core.graph import width
from llmc.ops.base import Op, Spec
from llmc.ops.lowering import Lowering

if TYPE_CHECKING:
    from torch import Tensor

SHRINK_SPLITS = 8


@dataclass(frozen=True)
class Lora(Op):
    """`y + up[a] @ down[a] @ x` for a token whose adapter is `a`; -1 adds nothing.

    `down` is `[slots, rank, inputs]` and `up` is `[slots, rank, outputs]`. After an Embed, `x` is token
    ids, which stand for one-hot rows counted from `first`. Without `adapters`, every token uses slot 0.
    """

    first: int = 0

    in_place: ClassVar[dict[int, int]] = {0: 0}

    def infer(self, y: Spec, x: Spec, down: Spec, up: Spec, adapters: Spec | None = None) -> list[Spec]:
        return [y]

    def lower(
        self, b: Lowering, y: Value, x: Value, down: Value, up: Value, adapters: Value | None = None
    ) -> Sequence[Value]:
        """All slots as one wide adapter, with the other slots' columns zeroed between its two products."""
        slots, rank, inputs = Spec.of(down).shape
        downs = b.Reshape(down, [slots * rank, inputs])
        zero = b.constant(0, y.dtype)
        if x.dtype == DataType.INT32:
            column = b.Sub(b.cast(x, DataType.INT64), self.first)
            held = b.Max(b.Min(column, inputs - 1), 0)
            low = b.Transpose(b.Where(b.Equal(column, held), b.Gather(downs, held, axis=1), zero), perm=[1, 0])
        else:
            low = b.Gemm(x, downs, transB=1)
        if adapters is not None:
            owners = b.constant(np.repeat(np.arange(slots), rank), DataType.INT32)
            low = b.Where(b.Equal(b.Unsqueeze(adapters, [1]), owners), low, zero)
        return [b.Add(y, b.MatMul(low, b.Reshape(up, [slots * rank, width(up)])))]

    def scratch_bytes(self, y: Spec, x: Spec, down: Spec, *rest: Spec) -> int:
        return int(SHRINK_SPLITS * y.shape[0] * down.shape[1] * 4)

    def launch(self, outputs: Sequence[Tensor], scratch: Tensor, y: Tensor, *inputs: Tensor) -> None:
        from llmc.ops.lora.kernels import lora

        lora(outputs[0], scratch, self.first, y, *inputs)
