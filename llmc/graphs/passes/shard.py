"""Tensor parallelism: each rank keeps some inputs of every row Linear, and computes only what leads to them."""

import math
from dataclasses import replace as changed
from typing import cast

import numpy as np
import onnx_ir as ir

from llmc.format.graph import inputs, prune, replace
from llmc.graphs.projection import Projection, projections
from llmc.ops import Attention, Collective, Embed, PagedAttention, Spec, op_of
from llmc.weights.matrix import BITS
from llmc.weights.recipes import Weight

# A quantisation group may be cut into groups that repeat its scale. Below this size the scales cost too much.
_SMALLEST_GROUP = 32
_DENSE_ALIGNMENT = 16  # what tensor cores want of a row's length


def obstacle(graph: ir.Graph, count: int) -> str | None:
    """Why the graph cannot be divided among this many ranks, if it cannot."""
    for op in map(op_of, graph):
        if isinstance(op, Attention | PagedAttention):
            if op.heads % count:
                return f"{op.heads} attention heads do not divide among {count} ranks"
            if op.kv_heads % count and count % op.kv_heads:
                return f"{op.kv_heads} KV heads can be neither divided nor replicated evenly among {count} ranks"
    for node, projection in projections(graph):
        if projection.role == "row":
            matrix, edges = projection.matrix, _edges(node, count)
            if len(set(edges)) <= count:
                return f"the {matrix.inputs} inputs of {matrix.name} are too few for {count} ranks"
            if matrix.format in BITS and any(edge % min(matrix.group, _SMALLEST_GROUP) for edge in edges[:-1]):
                return f"{matrix.name} would be cut at input {edges[1]}, inside a quantisation group of {matrix.group}"
    return None


def shard(graph: ir.Graph, index: int, count: int) -> ir.Graph:
    """Shard `index` of `count`, as a new graph unless it is the only one."""
    if count == 1:
        return graph
    graph = graph.clone()
    for node, projection in projections(graph):
        if projection.role == "row":
            part = _row_share(node, projection, *_edges(node, count)[index : index + 2])
            whole = Collective("all_reduce", count)(part, before=node)
        elif projection.role == "vocabulary":
            whole = _vocabulary_share(node, projection, index, count)
        else:
            continue
        replace(node.outputs, [whole])
    prune(graph)
    return graph


def _edges(node: ir.Node, count: int) -> list[int]:
    """Where a row Linear's inputs are cut: between heads, or else as evenly as its groups allow."""
    matrix, source = node.meta["projection"].matrix, inputs(node)[0].producer()
    assert source is not None
    if isinstance(op := op_of(source), Attention | PagedAttention):
        sizes = [op.head_dim]
    else:
        sizes = [matrix.group, _SMALLEST_GROUP, 1] if matrix.format in BITS else [_DENSE_ALIGNMENT, 1]
    unit = next((size for size in sizes if matrix.inputs >= size * count), 1)
    return [matrix.inputs // unit * index // count * unit for index in range(count)] + [matrix.inputs]


def _row_share(node: ir.Node, projection: Projection, start: int, stop: int) -> ir.Value:
    bias = projection.bias
    if bias and start:  # the sum must hold it once; zeros keep every shard's graph alike
        bias = Weight.of(np.zeros(bias.shape, bias.dtype))
    share = changed(projection, matrix=projection.matrix.take_columns(start, stop), bias=bias)
    return share(_columns(inputs(node)[0], start, stop), node)


def _columns(value: ir.Value, start: int, stop: int) -> ir.Value:
    """Compute only some columns of a value, by narrowing everything back to the column Linears."""
    node = value.producer()
    assert node is not None
    op, given = op_of(node), inputs(node)
    if projection := node.meta.get("projection"):
        assert projection.role == "column"
        return cast(Projection, projection).take_rows(np.arange(start, stop), f"[{start}:{stop}]")(given[0], node)
    if isinstance(op, Attention | PagedAttention):
        return _heads(node, op, start // op.head_dim, stop // op.head_dim)
    assert node.op_type in ("Activation", "Norm")  # a norm here is of each head alone
    return op(*(x if x.is_initializer() else _columns(x, start, stop) for x in given), before=node)


def _heads(node: ir.Node, op: Attention | PagedAttention, first: int, last: int) -> ir.Value:
    """Some query heads, with the KV heads they read. Ranks that split a group each hold its KV head."""
    group, size = op.heads // op.kv_heads, op.head_dim
    kv_first, kv_last = first // group, math.ceil(last / group)
    q, k, v, *rest = inputs(node)
    q = _columns(q, first * size, last * size)
    k, v = (_columns(x, kv_first * size, kv_last * size) for x in (k, v))
    if isinstance(op, PagedAttention):
        blocks, halves, _, *block = Spec.of(rest[1]).shape
        rest[1].shape = ir.Shape([blocks, halves, kv_last - kv_first, *block])
    narrowed = changed(op, heads=last - first, kv_heads=kv_last - kv_first).node(q, k, v, *rest, before=node)
    replace(node.outputs[1:], narrowed.outputs[1:])
    return narrowed.outputs[0]


def _vocabulary_share(node: ir.Node, projection: Projection, index: int, count: int) -> ir.Value:
    """Shares are of one size. The last token's row pads them, where no token id points and no logit is kept."""
    vocabulary = projection.matrix.outputs
    size = math.ceil(vocabulary / count)
    if size > _DENSE_ALIGNMENT:
        size += -size % _DENSE_ALIGNMENT
    first, op, given = index * size, op_of(node), inputs(node)
    share = projection.take_rows(np.arange(first, first + size).clip(max=vocabulary - 1), f"[{first}:{first + size}]")
    if isinstance(op, Embed):
        part = share.lookup(changed(op, first=first), given[0], given[1], node)
        return Collective("all_reduce", count)(part, before=node)
    return Collective("all_gather", count, vocabulary)(share(given[0], node), before=node)
