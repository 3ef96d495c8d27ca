"""Cuts a graph into the pieces that a backend can host, and the nodes between them that it cannot."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import groupby

import onnx_ir as ir

from llmc.format.graph import inputs, new_graph


@dataclass(frozen=True, eq=False)
class Piece:
    """Neighbouring nodes, with the whole graph's values that they read (weights too) and that others read."""

    nodes: list[ir.Node]
    inputs: list[ir.Value]
    outputs: list[ir.Value]

    @staticmethod
    def of(nodes: list[ir.Node]) -> "Piece":
        inside = set(nodes)
        read = dict.fromkeys(
            value for node in nodes for value in inputs(node) if value.producer() not in inside
        )
        made = (value for node in nodes for value in node.outputs)
        needed = [v for v in made if v.is_graph_output() or any(use.node not in inside for use in v.uses())]
        return Piece(nodes, list(read), needed)

    def graph(self) -> ir.Graph:
        """A copy that stands alone, with the same names. Weights stay initializers, and share their data."""
        graph = new_graph()
        copies: dict[ir.Value | None, ir.Value | None] = {None: None}
        for value in self.inputs:
            copies[value] = copy = ir.val(
                value.name, value.dtype, value.shape, const_value=value.const_value
            )
            if value.is_initializer():
                graph.register_initializer(copy)
            else:
                graph.inputs.append(copy)
        for node in self.nodes:
            outputs = [ir.val(value.name, value.dtype, value.shape) for value in node.outputs]
            arguments = [copies[value] for value in node.inputs]
            twin = ir.Node(
                node.domain, node.op_type, arguments, node.attributes, outputs=outputs, name=node.name
            )
            twin.meta.update(node.meta)
            graph.append(twin)
            copies.update(zip(node.outputs, outputs, strict=True))
        graph.outputs.extend(made for value in self.outputs if (made := copies[value]) is not None)
        return graph.clone()  # only a graph's constructor reserves its inputs' names against new values


def partition(graph: ir.Graph, host: Callable[[ir.Node], Hashable | None]) -> list[Piece | ir.Node]:
    """Neighbours to which `host` gives one answer become a piece. A node for which it gives None stays alone."""
    steps: list[Piece | ir.Node] = []
    for key, group in groupby(graph, host):
        nodes = list(group)
        steps += nodes if key is None else [Piece.of(nodes)]
    return steps
