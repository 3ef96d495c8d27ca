"""Turns a graph into a list of launches over memory that is laid out once."""

from collections.abc import Callable, Mapping
from functools import cache, partial

import onnx_ir as ir
import torch

from llmc.backends.arena import Arena, sized
from llmc.format.graph import inputs
from llmc.ops import Split, op_of
from llmc.ops.device import TORCH_DTYPES, carve

Step = Callable[[], None]


class Program:
    def __init__(self, graph: ir.Graph, capacity: Mapping[str, int]) -> None:
        """`capacity` holds the largest value of each symbolic size."""
        self.graph, self._arena = graph, Arena(graph, capacity)
        self.arena_bytes = self._arena.nbytes

    def bind(
        self, sizes: Mapping[str, int], given: Mapping[str, torch.Tensor], arena: torch.Tensor
    ) -> tuple[list[Step], dict[str, torch.Tensor]]:
        """The launches and the outputs for one set of sizes. `given` holds the weights and the graph's inputs."""
        view = cache(partial(carve, arena))
        scratch = arena[: self._arena.scratch_bytes]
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
                    tensors[value] = view(self._arena.offsets[value], TORCH_DTYPES[dtype], *shape)
            outputs = [tensors[value] for value in node.outputs]
            if any(output.numel() for output in outputs):  # a head with no wanted rows does nothing
                steps.append(partial(op.launch, outputs, scratch, *arguments))
        return steps, {str(value.name): tensors[value] for value in self.graph.outputs}
