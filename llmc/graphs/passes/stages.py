"""Pipeline parallelism: cuts the residual stream between layers, so that stages hold about equal bytes."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

import onnx_ir as ir

from llmc.format.graph import graph_input, inputs, prune
from llmc.format.signature import Signature
from llmc.ops import Spec


def cut_points(graph: ir.Graph) -> list[str]:
    """The taps that have a layer with work to do on either side."""
    return list(dict.fromkeys(Signature.of(graph).taps))[1:-1]


def balance(graph: ir.Graph, count: int) -> list[str]:
    """The cuts that make the heaviest of `count` stages lightest."""
    points = cut_points(graph)
    weights: list[dict[ir.Value, int]] = [{}]  # a tied table counts at both ends, since both keep a copy
    for node in graph:
        weights[-1] |= {x: x.const_value.nbytes for x in inputs(node) if x.const_value is not None}
        if node.outputs[0].name in points:
            weights.append({})
    return [points[end - 1] for end in divide([sum(layer.values()) for layer in weights], count)]


def divide(sizes: Sequence[int], count: int) -> list[int]:
    """Where each run but the first begins. The largest sum is least, then the next largest, and so on."""
    before = [0, *accumulate(sizes)]

    @cache
    def best(end: int, runs: int) -> tuple[list[int], list[int]]:
        """For the first `end` sizes: the sums from large to small, and the starts."""
        if runs == 1:
            return [before[end]], []
        options = ((start, *best(start, runs - 1)) for start in range(runs - 1, end))
        return min(
            (sorted([*sums, before[end] - before[start]], reverse=True), [*starts, start])
            for start, sums, starts in options
        )

    return best(len(sizes), count)[1]


def cut_stages(graph: ir.Graph, cuts: Sequence[str]) -> Iterator[ir.Graph]:
    """Each cut's tap is an output of one stage and an input of the next. Uncut, `graph` is the stage."""
    for received, sent in zip([None, *cuts], [*cuts, None], strict=True):
        yield _stage(graph.clone(), received, sent) if cuts else graph


def _stage(graph: ir.Graph, received: str | None, sent: str | None) -> ir.Graph:
    nodes = list(graph)
    places = {node.outputs[0].name: place for place, node in enumerate(nodes)}
    own = set(nodes[places[received] + 1 if received else 0 : places[sent] + 1 if sent else None])
    for value in [value for value in graph.outputs if value.producer() not in own]:
        graph.outputs.remove(value)
    if sent:
        graph.outputs.append(nodes[places[sent]].outputs[0])
    if received:
        stream = nodes[places[received]].outputs[0]
        shape, dtype = Spec.of(stream)
        stream.replace_all_uses_with(graph_input(graph, received, dtype, shape))
    prune(graph)  # which keeps the rotary angles: every stage computes its own
    return graph
