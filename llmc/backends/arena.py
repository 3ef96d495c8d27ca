"""Lays out a graph's activations in one buffer. It needs no torch, so `llmc inspect` can size it."""

import math
from collections.abc import Mapping

import onnx_ir as ir

from llmc.format.graph import inputs
from llmc.ops import Spec, Split, op_of


def sized(value: ir.Value, sizes: Mapping[str, int]) -> Spec:
    shape, dtype = Spec.of(value)
    return Spec(tuple(sizes.get(size, size) for size in shape), dtype)


def aligned(size: int) -> int:
    return size + -size % 256


class Arena:
    """A value's place is reused once its last reader has run."""

    def __init__(self, graph: ir.Graph, capacity: Mapping[str, int], scratch: bool = True) -> None:
        """`capacity` holds each symbolic size's largest value. `scratch` puts the GPU kernels' first."""

        def scratch_of(node: ir.Node) -> int:
            return op_of(node).scratch_bytes(*(x and sized(x, capacity) for x in node.inputs))

        self.scratch_bytes = self.nbytes = aligned(max(map(scratch_of, graph))) if scratch else 0
        self.offsets: dict[ir.Value, int] = {}

        owner: dict[ir.Value, ir.Value] = {}  # for a view, the value whose memory it is
        last_reader: dict[ir.Value, ir.Node | None] = {}
        for node in graph:
            for index, value in enumerate(node.outputs):
                if (source := self._viewed(node, index)) is not None:
                    owner[value] = owner.get(source, source)
            last_reader |= {owner.get(value, value): node for value in (*inputs(node), *node.outputs)}
        last_reader |= {owner.get(value, value): None for value in graph.outputs}

        def size(value: ir.Value) -> int:
            shape, dtype = sized(value, capacity)
            return aligned(int(math.prod(shape) * dtype.itemsize))

        spare: list[tuple[int, int]] = []  # (size, offset)
        held: dict[ir.Value, tuple[int, int]] = {}
        for node in graph:
            for value in (value for value in node.outputs if value not in owner):
                place = min((place for place in spare if place[0] >= size(value)), default=None)
                if place is None:
                    place = size(value), self.nbytes
                    self.nbytes += size(value)
                else:
                    spare.remove(place)
                held[value], self.offsets[value] = place, place[1]
            spare += [held.pop(value) for value in list(held) if last_reader[value] is node]

    @staticmethod
    def _viewed(node: ir.Node, output: int) -> ir.Value | None:
        op = op_of(node)
        index = 0 if isinstance(op, Split) else op.in_place.get(output)
        return None if index is None else node.inputs[index]
