"""Turns a graph into a list of launches over memory that is laid out once."""

import math
from collections.abc import Callable, Mapping
from functools import cache, partial

import onnx_ir as ir
import torch

from llmc.core.graph import inputs
from llmc.ops import Spec, Split, op_of
from llmc.ops.device import TORCH_DTYPES, carve

Step = Callable[[], None]


def sized(value: ir.Value, sizes: Mapping[str, int]) -> Spec:
    shape, dtype = Spec.of(value)
    return Spec(tuple(sizes.get(size, size) for size in shape), dtype)


def aligned(size: int) -> int:
    return size + -size % 256


class Program:
    """Activations share one arena: a value's place is reused once its last reader has run."""

    def __init__(self, graph: ir.Graph, capacity: Mapping[str, int]) -> None:
        """`capacity` holds the largest value of each symbolic size."""
        self.graph = graph
        scratch = (op_of(node).scratch_bytes(*(x and sized(x, capacity) for x in node.inputs)) for node in graph)
        self._scratch_bytes = self.arena_bytes = aligned(max(scratch))
        self._offsets: dict[ir.Value, int] = {}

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
                    place = size(value), self.arena_bytes
                    self.arena_bytes += size(value)
                else:
                    spare.remove(place)
                held[value], self._offsets[value] = place, place[1]
            spare += [held.pop(value) for value in list(held) if last_reader[value] is node]

    @staticmethod
    def _viewed(node: ir.Node, output: int) -> ir.Value | None:
        op = op_of(node)
        index = 0 if isinstance(op, Split) else op.in_place.get(output)
        return None if index is None else node.inputs[index]

    def bind(
        self, sizes: Mapping[str, int], given: Mapping[str, torch.Tensor], arena: torch.Tensor
    ) -> tuple[list[Step], dict[str, torch.Tensor]]:
        """The launches and the outputs for one set of sizes. `given` holds the weights and the graph's inputs."""
        view = cache(partial(carve, arena))
        scratch = arena[: self._scratch_bytes]
        tensors = {value: given[str(value.name)] for value in (*self.graph.inputs, *self.graph.initializers.values())}
        steps: list[Step] = []
        for node in self.graph:
            op = op_of(node)
            arguments = [None if value is None else tensors[value] for value in node.inputs]
            if isinstance(op, Split):
                tensors.update(zip(node.outputs, tensors[inputs(node)[0]].split(op.sizes, dim=1), strict=True))
                continue
            for index, value in enumerate(node.outputs):
                if index in op.in_place:
                    tensors[value] = arguments[op.in_place[index]]
                else:
                    shape, dtype = sized(value, sizes)
                    tensors[value] = view(self._offsets[value], TORCH_DTYPES[dtype], *shape)
            outputs = [tensors[value] for value in node.outputs]
            if any(output.numel() for output in outputs):  # a head with no wanted rows does nothing
                steps.append(partial(op.launch, outputs, scratch, *arguments))
        return steps, {str(value.name): tensors[value] for value in self.graph.outputs}
