"""Emits the nodes of an exported model, in an opset that older runtimes know too."""

import math
from typing import Any

import onnx_ir as ir

from llmc.ops.emitter import Lowering

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class Opset18(Lowering):
    """Appends to a graph of its own. The two later ops that lowerings use are spelled out."""

    def __init__(self) -> None:
        super().__init__(ir.Graph([], [], nodes=[], opset_imports={"": 18}, name="llmc"), "export")
        self.source = ir.node("Constant", [], name="llmc")  # marks the end, until it is pruned
        self.graph.append(self.source)

    def number(self, value: Any) -> ir.Value:
        return self.constant(value, FLOAT)

    def RMSNormalization(self, x: ir.Value, weight: ir.Value, epsilon: float) -> Any:
        mean_square = self.ReduceMean(self.Mul(x, x), [-1])
        return self.Mul(self.Div(x, self.Sqrt(self.Add(mean_square, self.number(epsilon)))), weight)

    def Gelu(self, x: ir.Value, approximate: str) -> Any:
        if approximate == "tanh":
            cubic = self.Mul(self.Pow(x, self.number(3)), self.number(0.044715))
            curve = self.Tanh(self.Mul(self.Add(x, cubic), self.number(math.sqrt(2 / math.pi))))
        else:
            curve = self.Erf(self.Div(x, self.number(math.sqrt(2))))
        return self.Mul(self.Mul(x, self.Add(curve, self.number(1))), self.number(0.5))
