"""Tensor parallelism: each rank keeps some inputs of every row Linear, and computes only what leads to them.

Experts are divided likewise, each by its inner columns.
"""

import math
from dataclasses import replace as changed

import numpy as np
import onnx_ir as ir

from llmc.format.graph import inputs, prune, replace, width
from llmc.graphs.mixture import mixtures
from llmc.graphs.projection import Projection, projections
from llmc.ops import Attention, Collective, Embed, Experts, PagedAttention, Spec, Split, op_of
from llmc.weights.matrix import BITS, Matrix
from llmc.weights.recipes import Weight

# A quantisation group may be cut into groups that repeat its scale. Smaller ones cost too much.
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
    rows = [(each.matrix, _head_size(node)) for node, each in projections(graph) if each.role == "row"]
    for matrix, head_size in rows + [(mixture.down, None) for _, mixture in mixtures(graph)]:
        edges = _edges(matrix, count, head_size)
        if len(set(edges)) <= count:
            return f"the {matrix.inputs} inputs of {matrix.name} are too few for {count} ranks"
        unit = math.gcd(matrix.group, _SMALLEST_GROUP) if _has_groups(matrix) else 1
        if any(edge % unit for edge in edges[:-1]):
            group = f"a quantisation group of {matrix.group}"
            return f"{matrix.name} would be cut at input {edges[1]}, inside {group}"
    return None


def shard(graph: ir.Graph, index: int, count: int) -> ir.Graph:
    """Shard `index` of `count`, as a new graph unless it is the only one."""
    if count == 1:
        return graph
    graph = graph.clone()
    total = Collective("all_reduce", count)
    tables: dict[Weight, Matrix] = {}
    for node, projection in projections(graph):
        if projection.role == "row":
            start, stop = _edges(projection.matrix, count, _head_size(node))[index : index + 2]
            replace(node.outputs, [total(_row_share(node, projection, start, stop), before=node)])
        elif projection.role == "vocabulary":
            replace(node.outputs, [_vocabulary_share(node, projection, index, count, tables)])
    for node, mixture in mixtures(graph):
        op, (x, logits, *_) = op_of(node), inputs(node)
        assert isinstance(op, Experts)
        share = mixture.share(*_edges(mixture.down, count, None)[index : index + 2])
        replace(node.outputs, [total(share(op, x, logits, node), before=node)])
    prune(graph)
    return graph


def _has_groups(matrix: Matrix) -> bool:
    return matrix.format in BITS or matrix.group < matrix.inputs


def _head_size(linear: ir.Node) -> int | None:
    """Of the attention that a Linear reads, if it reads one."""
    source = inputs(linear)[0].producer()
    op = None if source is None else op_of(source)
    return op.head_dim if isinstance(op, Attention | PagedAttention) else None


def _edges(matrix: Matrix, count: int, head_size: int | None) -> list[int]:
    """Where a matrix's inputs are cut: between heads, or else as evenly as its groups allow."""
    sizes = [_DENSE_ALIGNMENT]
    if head_size:
        sizes = [head_size]
    elif _has_groups(matrix):
        sizes = [matrix.group, _SMALLEST_GROUP]
    unit = next((size for size in sizes if matrix.inputs >= size * count), 1)
    return [matrix.inputs // unit * index // count * unit for index in range(count)] + [matrix.inputs]


def _row_share(node: ir.Node, projection: Projection, start: int, stop: int) -> ir.Value:
    bias = projection.bias
    if bias and start:  # the sum must hold it once; zeros keep every shard's graph alike
        bias = Weight.of(np.zeros(bias.shape, bias.dtype))
    share = changed(projection, matrix=projection.matrix.take_columns(start, stop), bias=bias)
    return share(_columns(inputs(node)[0], start, stop, node), node)


def _columns(value: ir.Value, start: int, stop: int, reader: ir.Node) -> ir.Value:
    """Compute only some columns of a value, by narrowing everything back to the column Linears.

    What needs all columns, such as a norm over all heads, is computed whole on every rank and then cut.
    """
    node = value.producer()
    if node is not None:
        op, given = op_of(node), inputs(node)
        projection: Projection | None = node.meta.get("projection")
        if projection and projection.role == "column":
            return projection.take_rows(np.arange(start, stop), f"[{start}:{stop}]")(given[0], node)
        if isinstance(op, Attention | PagedAttention) and not (start % op.head_dim or stop % op.head_dim):
            return _heads(node, op, start // op.head_dim, stop // op.head_dim)
        if _is_separable(node, start, stop):
            narrowed = [x if x.is_initializer() else _columns(x, start, stop, node) for x in given]
            return op(*narrowed, before=node)
    sizes = tuple(size for size in (start, stop - start, width(value) - stop) if size)
    if len(sizes) == 1:
        return value
    return Split(sizes).node(value, before=reader).outputs[1 if start else 0]


def _is_separable(node: ir.Node, start: int, stop: int) -> bool:
    """Whether these columns of a node's output depend on the same columns of its inputs alone."""
    if node.op_type == "Norm":
        run = width(inputs(node)[1])
        return not (start % run or stop % run)
    return node.op_type in ("Activation", "Add", "Scale")


def _heads(node: ir.Node, op: Attention | PagedAttention, first: int, last: int) -> ir.Value:
    """Some query heads, with the KV heads they read. Ranks that split a group each hold its KV head."""
    group, size = op.heads // op.kv_heads, op.head_dim
    kv_first, kv_last = first // group, math.ceil(last / group)
    given, rest = inputs(node), node.inputs[3:]
    q = _columns(given[0], first * size, last * size, node)
    k, v = (_columns(x, kv_first * size, kv_last * size, node) for x in given[1:3])
    if isinstance(op, PagedAttention) and (cache := rest[1]) is not None:
        blocks, halves, _, *block = Spec.of(cache).shape
        cache.shape = ir.Shape([blocks, halves, kv_last - kv_first, *block])
    narrowed = changed(op, heads=last - first, kv_heads=kv_last - kv_first).node(
        q, k, v, *rest, before=node
    )
    replace(node.outputs[1:], narrowed.outputs[1:])
    return narrowed.outputs[0]


def _vocabulary_share(
    node: ir.Node, projection: Projection, index: int, count: int, tables: dict[Weight, Matrix]
) -> ir.Value:
    """Shares are of one size. The last token's row pads them, where no token id points and no logit is kept.

    `tables` holds the shares made so far, so that a tied head's stays the table's.
    """
    vocabulary = projection.matrix.outputs
    size = math.ceil(vocabulary / count)
    if size > _DENSE_ALIGNMENT:
        size += -size % _DENSE_ALIGNMENT
    first, op, given = index * size, op_of(node), inputs(node)
    rows = np.arange(first, first + size).clip(max=vocabulary - 1)
    share = projection.take_rows(rows, f"[{first}:{first + size}]")
    table = tables.setdefault(projection.matrix.data, share.matrix)
    share = changed(share, matrix=changed(share.matrix, data=table.data, scale=table.scale))
    if isinstance(op, Embed):
        part = share.lookup(changed(op, first=first), given[0], given[1], node)
        return Collective("all_reduce", count)(part, before=node)
    return Collective("all_gather", count, vocabulary)(share(given[0], node), before=node)
