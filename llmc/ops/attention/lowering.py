"""Attention in standard ONNX. Only this part of a lowered graph pads sequences to a rectangle.

In decoding a node costs more than its arithmetic. So the heads of q, k and v are rows of one table, and
every change of layout is one gather whose index all layers share.
Padding repeats a sequence's own last token, so nothing that another request wrote is ever read.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from onnx_ir import DataType, Shape, Value

from llmc.format.graph import width
from llmc.ops.attention.settings import CachedHeads, Heads
from llmc.ops.base import Spec
from llmc.ops.emitter import Lowering
from llmc.weights.recipes import FLOAT8, FLOAT8_MAX, Array


class _Queries(NamedTuple):
    starts: Value  # [sequences, 1]
    lengths: Value  # [sequences, 1]
    offsets: Value  # [sequences, longest], within the sequence
    real: Value  # [sequences * longest], false for padding
    longest: Value


def lower_bidirectional(
    b: Lowering, op: Heads, q: Value, k: Value, v: Value, angles: Value | None, query_starts: Value
) -> Any:
    queries = _queries(b, query_starts)

    def key_rows() -> list[Value]:
        halves = np.split(op.heads + np.arange(2 * op.kv_heads), 2)
        return [_as_index(b, _rows(b, op, queries, heads)) for heads in halves]

    def visible() -> Any:
        keys = b.Range(0, queries.longest, 1)
        reach = b.Abs(b.Sub(b.Unsqueeze(queries.offsets, [2]), keys))
        real = b.Less(keys, b.Unsqueeze(queries.lengths, [2]))
        return b.And(real, b.LessOrEqual(reach, op.window or 1 << 40))

    table = _rotated_heads(b, op, q, k, v, angles)
    read = b.shared(("key rows", op.heads, op.kv_heads), key_rows)
    keys, values = (b.GatherND(table, rows) for rows in read)
    return _attend(b, op, table, keys, values, queries, b.shared(("visible", op.window), visible))


def lower_paged(
    b: Lowering,
    op: CachedHeads,
    q: Value,
    k: Value,
    v: Value,
    angles: Value | None,
    cache: Value,
    query_starts: Value,
    context_lens: Value,
    block_table: Value,
    slots: Value,
) -> list[Value]:
    """The cache input becomes `[rows, head_dim]`, and bytes if it is FP8. Bind it to the output too."""
    pool, _, _, block_size, _ = Spec.of(cache).shape
    fp8 = cache.dtype == DataType.FLOAT8E4M3FN
    cache.shape = Shape([f"{pool}_rows_{op.kv_heads}", op.head_dim])
    queries = _queries(b, query_starts)
    head_rows = np.arange(2 * op.kv_heads) * block_size  # within a block: the keys' heads, then the values'

    def first_row(block: Value, position: Value) -> Any:
        return b.Add(b.Mul(block, 2 * op.kv_heads * block_size), b.Mod(position, block_size))

    def written_rows() -> Any:
        """The whole table is written, which saves a node. Its queries go to block 0, which nothing reads."""
        slot = b.Reshape(b.cast(slots, DataType.INT64), [-1, 1])
        is_kept = np.repeat([0, 1], [op.heads, len(head_rows)])
        first = b.Mul(first_row(b.Div(slot, block_size), slot), is_kept)
        within = np.append(np.arange(op.heads) % block_size, head_rows)
        return b.Reshape(b.Add(first, within), [1, -1, 1])

    def window() -> tuple[Value, Value]:
        context = b.Unsqueeze(b.cast(context_lens, DataType.INT64), [1])
        cached = b.Sub(context, queries.lengths)
        first = b.Max(b.Sub(cached, (op.window or 1 << 40) - 1), 0)
        keys = b.Add(first, b.Range(0, b.ReduceMax(b.Sub(context, first), keepdims=0), 1))
        age = b.Sub(b.Unsqueeze(b.Add(cached, queries.offsets), [2]), b.Unsqueeze(keys, [1]))
        visible = b.And(b.GreaterOrEqual(age, 0), b.Less(age, op.window or 1 << 40))
        return b.Min(keys, b.Sub(context, 1)), visible

    def read_rows() -> list[Value]:
        blocks = b.GatherElements(b.cast(block_table, DataType.INT64), b.Div(positions, block_size), axis=1)
        rows = b.Unsqueeze(first_row(blocks, positions), [1])
        return [b.Add(rows, half[:, None]) for half in np.split(head_rows, 2)]

    new = table = _rotated_heads(b, op, q, k, v, angles)
    if fp8:
        cache.dtype = b.source.outputs[1].dtype = DataType.UINT8
        scales = np.repeat([1, op.k_scale, op.v_scale], [op.heads, op.kv_heads, op.kv_heads])[:, None]
        by_token = b.cast(b.Reshape(table, [-1, len(scales), op.head_dim]), DataType.FLOAT)
        codes = _encode_fp8(b, b.Div(by_token, b.constant(scales, DataType.FLOAT)))
        new = b.Reshape(codes, [1, -1, op.head_dim])
    written = b.shared(("written rows", slots, op.heads, op.kv_heads), written_rows)
    updated = b.ScatterND(cache, written, new)
    updated.shape = cache.shape
    positions, visible = b.shared(("window", op.window), window)
    read = b.shared(("read rows", block_table, op.window, op.kv_heads), read_rows)
    keys, values = (b.Gather(updated, rows) for rows in read)
    if fp8:
        keys = _decode_fp8(b, keys, op.k_scale, q.dtype)
        values = _decode_fp8(b, values, op.v_scale, q.dtype)
    return [_attend(b, op, table, keys, values, queries, visible), updated]


def _queries(b: Lowering, query_starts: Value) -> _Queries:
    def make() -> _Queries:
        edges = b.Unsqueeze(b.cast(query_starts, DataType.INT64), [1])
        starts = b.Slice(edges, [0], [-1])
        lengths = b.Sub(b.Slice(edges, [1], [1 << 40]), starts)
        longest = b.ReduceMax(lengths, keepdims=0)
        steps = b.Range(0, longest, 1)
        real = b.Reshape(b.Less(steps, lengths), [-1])
        return _Queries(starts, lengths, b.Min(steps, b.Sub(lengths, 1)), real, longest)

    return b.shared("queries", make)


def _rotated_heads(b: Lowering, op: Heads, q: Value, k: Value, v: Value, angles: Value | None) -> Any:
    """`[1, tokens * heads, head_dim]`."""
    split = q.producer()
    if split is not None and split.op_type == "Split" and list(split.outputs) == [q, k, v]:
        packed = split.inputs[0]
    else:
        packed = b.Concat(q, k, v, axis=1)
    table = b.Reshape(packed, [1, -1, op.head_dim])
    if angles is not None:
        turns = b.shared((angles, op.heads, op.kv_heads), lambda: _turns(b, op, angles, q.dtype))
        # Each head is a position of one sequence. CUDA's grid allows only 65,535 sequences.
        table = b.RotaryEmbedding(table, *turns, num_heads=1, rotary_embedding_dim=width(angles))
    table.dtype = q.dtype
    return table


def _turns(b: Lowering, op: Heads, angles: Value, dtype: DataType | None) -> list[Value]:
    """The cosines and sines for each row of the table of heads. Values turn by no angle."""
    unturned = b.constant(np.repeat([[1, 0]], width(angles) // 2, axis=1), dtype)
    choices = b.Concat(unturned, b.cast(angles, dtype), axis=0)
    tokens = b.Unsqueeze(b.Range(1, b.Gather(b.Shape(choices), 0), 1), [1])
    turned = np.repeat([1, 0], [op.heads + op.kv_heads, op.kv_heads])
    chosen = b.Reshape(b.Mul(tokens, turned), [1, -1])
    return [b.Gather(half, chosen, axis=0) for half in b.Split(choices, axis=1, num_outputs=2, outputs=2)]


def _rows(b: Lowering, op: Heads, queries: _Queries, heads: Array) -> Any:
    """`[sequences, heads, longest]`: where these heads of each new token lie in the table."""
    tokens = b.Unsqueeze(b.Add(queries.starts, queries.offsets), [1])
    return b.Add(b.Mul(tokens, op.heads + 2 * op.kv_heads), heads[:, None])


def _as_index(b: Lowering, rows: Value) -> Any:
    return b.Mul(b.Unsqueeze(rows, [3]), [0, 1])


def _attend(
    b: Lowering,
    op: Heads,
    table: Value,
    keys: Value,
    values: Value,
    queries: _Queries,
    visible: Value,
) -> Any:
    """In decoding, the query heads of a group become extra query positions, and share one read of the keys.

    In prefill they stay apart, which gives the threads more and smaller tasks.
    """
    group, dtype = op.heads // op.kv_heads, table.dtype

    def folded_heads() -> Any:
        always = b.constant(bool(op.softcap), DataType.BOOL)
        return b.Where(b.Or(b.Equal(queries.longest, 1), always), [group], [1])

    fold = b.shared(("fold", group, bool(op.softcap)), folded_heads)

    def query_rows() -> tuple[Value, Value]:
        rows = _rows(b, op, queries, np.arange(op.heads))
        places = b.Reshape(b.Range(0, b.Size(rows), 1), b.Shape(rows))
        by_token = b.Reshape(b.Transpose(places, perm=[0, 2, 1]), [-1, op.heads, 1])
        back = b.Compress(by_token, queries.real, axis=0)
        heads, per_head = b.Div(op.heads, fold), b.Mul(queries.longest, fold)
        head = b.Div(back, per_head)
        back = b.Concat(b.Div(head, heads), b.Mod(head, heads), b.Mod(back, per_head), axis=2)
        return _as_index(b, b.Reshape(rows, b.Concat([0], heads, [-1], axis=0))), back

    def mask() -> Any:
        bias = b.Where(visible, b.constant(0, dtype), b.constant(-np.inf, dtype))
        return b.Tile(b.Unsqueeze(bias, [1]), b.Concat([1, 1], fold, [1], axis=0))

    rows, back = b.shared(("query rows", op.heads, op.kv_heads, fold), query_rows)
    folded = b.GatherND(table, rows)
    bias = b.shared(("mask", op.window, fold), mask)
    if op.softcap:  # spelled out, since runtimes disagree on whether Attention caps before it masks
        scaled = b.Mul(folded, b.constant(op.scale / op.softcap, dtype))
        capped = b.Tanh(b.MatMul(scaled, b.Transpose(keys, perm=[0, 1, 3, 2])))
        scores = b.Add(b.Mul(capped, b.constant(op.softcap, dtype)), bias)
        mixed = b.MatMul(b.Softmax(scores, axis=-1), values)
    else:
        mixed = b.Attention(folded, keys, values, bias, scale=op.scale)
    return b.Reshape(b.GatherND(mixed, back), [-1, op.heads * op.head_dim])


def _encode_fp8(b: Lowering, x: Value) -> Any:
    """E4M3 bytes by arithmetic, because ScatterND and Gather take no FP8."""

    def number(value: float) -> Value:
        return b.constant(value, DataType.FLOAT)

    size = b.Min(b.Abs(x), number(FLOAT8_MAX))
    exponent = b.Floor(b.Div(b.Log(b.Max(size, number(2.0**-6))), number(np.log(2))))
    exponent = b.Max(exponent, number(-6))
    steps = b.Round(b.Mul(size, b.Pow(number(2), b.Sub(number(3), exponent))))
    code = b.Add(b.Mul(b.Add(exponent, number(6)), number(8)), steps)
    return b.cast(b.Add(code, b.Where(b.Less(x, number(0)), number(128), number(0))), DataType.UINT8)


def _decode_fp8(b: Lowering, codes: Value, scale: float, dtype: DataType | None) -> Any:
    table = np.arange(256, dtype=np.uint8).view(FLOAT8).astype(np.float32) * scale
    return b.Gather(b.constant(table, dtype), b.cast(codes, DataType.INT32))
