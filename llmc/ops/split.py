"""Cuts a packed product into its parts. On the GPU the parts are views, and nothing is launched."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import Value

from llmc.ops.base import Op, Spec
from llmc.ops.emitter import Lowering


@dataclass(frozen=True)
class Split(Op):
    sizes: tuple[int, ...]

    def infer(self, x: Spec) -> list[Spec]:
        return [Spec((x.shape[0], size), x.dtype) for size in self.sizes]

    def lower(self, b: Lowering, x: Value) -> Sequence[Value]:
        parts: Sequence[Value] = b.Split(x, self.sizes, axis=1, outputs=len(self.sizes))
        return parts
