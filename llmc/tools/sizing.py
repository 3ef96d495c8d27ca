"""What each rank of an engine needs and sends, calculated from its graph."""

import math
from typing import Any

import onnx_ir as ir

from llmc.backends.arena import Arena, sized
from llmc.backends.cuda.buckets import DEFAULT_SEQUENCES, DEFAULT_TOKENS, largest_shape
from llmc.backends.executor import room_for_cache
from llmc.format.graph import cache_bytes_per_token, caches, inputs
from llmc.format.graph_files import weight_bytes
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions
from llmc.ops import Collective, Spec, op_of
from llmc.weights.recipes import DTYPES

_GPU_TARGETS = ("cuda", "tensorrt")  # ONNX Runtime lays out its own memory


def size_ranks(manifest: Manifest, graphs: list[ir.Graph], gpu_bytes: int) -> dict[str, Any]:
    """`gpu_bytes` is what is free on each GPU. The load's options are taken at their defaults."""
    ranks = [_size_rank(manifest, graph, rank) for rank, graph in enumerate(graphs)]
    facts: dict[str, Any] = {}
    if manifest.target in _GPU_TARGETS:
        facts["gpu_bytes"] = gpu_bytes
        room = [(gpu_bytes - rank["weight_bytes"] - rank["step_bytes"], rank) for rank in ranks]
        facts["fits"] = all(free > 0 for free, _ in room)
        if manifest.cache_bytes_per_token:
            share, size = LoadOptions().memory_fraction, manifest.block_size
            tokens = min(
                room_for_cache(free, DEFAULT_SEQUENCES, manifest) * share / need
                for free, rank in room
                if (need := rank["cache_bytes_per_token"])
            )
            facts["cache_tokens"] = max(0, int(tokens) // size - 1) * size if facts["fits"] else 0
    if len(ranks) > 1:
        facts |= {"sent_bytes_per_token": sum(rank["sent_bytes_per_token"] for rank in ranks), "ranks": ranks}
    return facts


def _size_rank(manifest: Manifest, graph: ir.Graph, rank: int) -> dict[str, int]:
    stage, shard = divmod(rank, manifest.tp)
    sent = sum(op.sent_bytes(Spec.of(inputs(node)[0])) for node in graph if isinstance(op := op_of(node), Collective))
    if stage + 1 < manifest.pp:
        sent += manifest.hidden_size * DTYPES[manifest.dtype].itemsize
    return {
        "rank": rank,
        "stage": stage,
        "shard": shard,
        "weight_bytes": weight_bytes(graph),
        **({"step_bytes": _step_bytes(manifest, graph)} if manifest.target in _GPU_TARGETS else {}),
        "cache_bytes_per_token": cache_bytes_per_token(graph),
        "sent_bytes_per_token": sent,
    }


def _step_bytes(manifest: Manifest, graph: ir.Graph) -> int:
    """The activations and inputs of the largest step on a GPU, adapter slots among them."""
    shape = largest_shape(manifest, DEFAULT_TOKENS, DEFAULT_SEQUENCES)
    sizes = shape._asdict() | {"embed_count": shape.tokens, "sequence_edges": shape.sequences + 1}
    sizes["table_width"] = math.ceil(manifest.max_seq_len / manifest.block_size)
    specs = [sized(value, sizes) for value in set(graph.inputs) - set(caches(graph))]
    return Arena(graph, sizes).nbytes + sum(int(math.prod(dims) * dtype.itemsize) for dims, dtype in specs)
