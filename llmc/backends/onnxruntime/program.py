"""A rank's graph as a list of steps: ONNX Runtime sessions, and the collectives that it is cut at."""

from collections.abc import Callable, Mapping
from pathlib import Path

import onnx_ir as ir

from llmc.backends.onnxruntime.session import Session
from llmc.backends.partition import Piece, partition
from llmc.backends.peers import Peers
from llmc.format.graph import inputs
from llmc.format.options import LoadOptions
from llmc.ops import Collective, op_of
from llmc.weights.recipes import Array

Step = Callable[[Mapping[str, Array], Mapping[str, int]], dict[str, Array]]


class Program:
    def __init__(self, graph: ir.Graph, folder: Path, on_gpu: bool, options: LoadOptions, peers: Peers) -> None:
        parts = partition(graph, lambda node: None if isinstance(op_of(node), Collective) else "onnxruntime")
        self.sessions: list[Session] = []
        self._outputs = [str(value.name) for value in graph.outputs if not str(value.name).startswith("updated_")]
        self._steps: list[tuple[Step, list[str]]] = []  # each with the values that nothing reads after it
        reads = [part.inputs if isinstance(part, Piece) else inputs(part) for part in parts]
        last_reader = {value: part for part, values in zip(parts, reads, strict=True) for value in values}
        for part, values in zip(parts, reads, strict=True):
            if isinstance(part, Piece):
                self.sessions.append(Session(part.graph(), folder, on_gpu, options, alone=len(parts) == 1))
            spent = [str(v.name) for v in values if v.producer() and last_reader[v] is part and not v.is_graph_output()]
            self._steps.append((self.sessions[-1].run if isinstance(part, Piece) else _collective(part, peers), spent))

    def run(self, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> dict[str, Array]:
        values = dict(feeds)
        for step, spent in self._steps:
            values |= step(values, sizes)
            for name in spent:
                del values[name]
        return {name: values[name] for name in self._outputs}


def _collective(node: ir.Node, peers: Peers) -> Step:
    op, source, result = op_of(node), str(inputs(node)[0].name), str(node.outputs[0].name)
    assert isinstance(op, Collective)
    return lambda values, sizes: {result: peers.collect(op, values[source])}
