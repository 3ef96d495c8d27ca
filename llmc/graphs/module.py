"""What an architecture is written against: the checkpoint's modules, which turn into ops when applied."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from llmc.format.graph import batch_input, constant, graph_input, new_graph, width
from llmc.graphs.config import Config
from llmc.graphs.projection import Projection, Role
from llmc.graphs.source import Source
from llmc.ops import Embed, Norm
from llmc.weights.recipes import Weight


@dataclass
class Tracer:
    """The graph being traced, and what the engine has to know about it afterwards."""

    source: Source
    dtype: np.dtype[Any]
    max_seq_len: int
    block_size: int
    graph: ir.Graph = field(default_factory=new_graph)
    taps: list[ir.Value] = field(default_factory=list)
    table: Projection | None = None
    parameters: int = 0

    @property
    def onnx_dtype(self) -> ir.DataType:
        return ir.DataType.from_numpy(self.dtype)


@dataclass(frozen=True)
class Module:
    tracer: Tracer
    name: str = ""

    def __getitem__(self, child: str) -> Module:
        return Module(self.tracer, f"{self.name}.{child}".strip("."))

    def repeat(self, count: int) -> Iterator[Module]:
        return (self[str(index)] for index in range(count))

    def output(self, x: ir.Value) -> ir.Value:
        """Mark the residual stream after a layer. Golden checks compare it, and stages are cut at it."""
        if x not in self.tracer.taps:
            x.name = f"{self.name}.output"
        self.tracer.taps.append(x)
        return x

    def tensor(self, name: str, *shape: int) -> Weight:
        self.tracer.parameters += math.prod(shape)
        return self.tracer.source.tensor(self[name].name, shape)

    def projection(self, outputs: int, inputs: int, role: Role, bias: bool = False) -> Projection:
        matrix, dtype = self.tracer.source.matrix(self.name, (outputs, inputs)), self.tracer.dtype
        self.tracer.parameters += outputs * inputs
        if matrix.format == "dense":
            matrix = replace(matrix, data=matrix.data.astype(dtype))
        return Projection(matrix, self.tensor("bias", outputs).astype(dtype) if bias else None, role)

    def linear(self, x: ir.Value, outputs: int, role: Role, bias: bool = False) -> ir.Value:
        return self.projection(outputs, width(x), role, bias)(x)

    def embed(self, config: Config, scale: float = 1.0, embeds_scale: float = 1.0) -> ir.Value:
        tracer = self.tracer
        tracer.table = self.projection(config.vocabulary, config.hidden, "vocabulary")
        tokens = batch_input(tracer.graph, "token_ids")
        embeds = graph_input(tracer.graph, "embeds", tracer.onnx_dtype, ["embed_count", config.hidden])
        return self.output(tracer.table.lookup(Embed(scale=scale, embeds_scale=embeds_scale), tokens, embeds))

    def rms_norm(self, x: ir.Value, eps: float, size: int | None = None, plus_one: bool = False) -> ir.Value:
        """With `size`, each run of that many columns is normalised alone."""
        return Norm("rms", eps)(x, self._float32("weight", size or width(x), float(plus_one)))

    def layer_norm(self, x: ir.Value, eps: float, size: int | None = None) -> ir.Value:
        size = size or width(x)
        return Norm("layer", eps)(x, self._float32("weight", size), self._float32("bias", size))

    def _float32(self, name: str, size: int, offset: float = 0.0) -> ir.Value | None:
        weight = self.tensor(name, size).astype(np.float32).map(lambda values: values + np.float32(offset))
        return constant(self.tracer.graph, self[name].name, weight)
