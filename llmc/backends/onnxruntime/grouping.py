"""Divides a ragged batch into runs of similar sequences.

Lowered attention pads every sequence to the longest query and the longest context of its run, while
each further run reads all the weights again. Sequences share a run until the padding costs more.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from llmc.format.batch import BATCH_INPUTS, Batch
from llmc.format.graph_files import weight_bytes
from llmc.format.signature import Signature
from llmc.ops import Attention, PagedAttention, op_of
from llmc.weights.recipes import Array


@dataclass(frozen=True)
class Costs:
    """In bytes of memory traffic, with arithmetic counted at four operations a byte."""

    run: int
    key: int
    query_key_pair: int

    @staticmethod
    def of(graph: ir.Graph) -> "Costs":
        attention = [op for op in map(op_of, graph) if isinstance(op, Attention | PagedAttention)]
        pair = sum(op.heads * op.head_dim for op in attention)
        return Costs(max(weight_bytes(graph), 4 << 20), 2 * Signature.of(graph).cache_bytes_per_token, pair)


@dataclass(frozen=True)
class Run:
    feeds: dict[str, Array]
    places: dict[str, Array] | None  # by symbolic size, where the run's rows lie in the whole batch


def divide(batch: Batch, costs: Costs) -> list[Run]:
    feeds = {name: getattr(batch, name) for name in BATCH_INPUTS}
    if len(batch.context_lens) == 1:
        return [Run(feeds, None)]
    lengths = np.diff(batch.query_starts)
    groups = _group(lengths.tolist(), batch.context_lens.tolist(), costs)
    return (
        [Run(feeds, None)]
        if len(groups) == 1
        else [_select(feeds, lengths, np.sort(group)) for group in groups]
    )


def _group(lengths: list[int], contexts: list[int], costs: Costs) -> list[list[int]]:
    def cost(length: int, context: int) -> int:
        return context * (costs.key + length * costs.query_key_pair)

    groups: list[list[int]] = []
    longest = widest = useful = 0
    for length, context, index in sorted(
        zip(lengths, contexts, range(len(lengths)), strict=True), reverse=True
    ):
        useful += cost(length, context)
        widest = max(widest, context)
        if not groups or (len(groups[-1]) + 1) * cost(longest, widest) - useful > costs.run:
            groups.append([])
            longest, widest, useful = length, context, cost(length, context)
        groups[-1].append(index)
    return groups


def _select(feeds: dict[str, Array], lengths: Array, sequences: Array) -> Run:
    chosen = np.repeat(np.isin(np.arange(len(lengths)), sequences), lengths)
    renumbered = np.cumsum(chosen) - 1
    places = {
        "tokens": np.flatnonzero(chosen),
        "sequences": sequences,
        "logit_count": np.flatnonzero(chosen[feeds["logit_rows"]]),
        "hidden_count": np.flatnonzero(chosen[feeds["hidden_rows"]]),
    }
    part = {name: feeds[name][places[dims[0]]] for name, dims in BATCH_INPUTS.items() if dims[0] in places}
    part["query_starts"] = np.concatenate([[0], np.cumsum(lengths[sequences])])
    part["logit_rows"], part["hidden_rows"] = (
        renumbered[part["logit_rows"]],
        renumbered[part["hidden_rows"]],
    )
    return Run(part, places)
