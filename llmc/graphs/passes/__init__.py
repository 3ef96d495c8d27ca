"""The passes, in the order they run."""

from collections.abc import Iterator

import onnx_ir as ir

from llmc.core.adapter import Adapter
from llmc.core.options import BuildOptions
from llmc.graphs.passes.adapter_slots import add_adapter_slots
from llmc.graphs.passes.fuse import fuse
from llmc.graphs.passes.merge_adapter import merge_adapter
from llmc.graphs.passes.pack import pack
from llmc.graphs.passes.quantize import quantize
from llmc.graphs.passes.quantize_cache import quantize_cache
from llmc.graphs.passes.shard import shard
from llmc.graphs.passes.stages import cut_stages


def transform_model(
    graph: ir.Graph, options: BuildOptions, adapter: Adapter | None, cache_scales: dict[str, tuple[float, float]]
) -> None:
    """The passes over the whole model, in place."""
    merge_adapter(graph, adapter, options)
    quantize(graph, options)
    if options.kv_dtype == "fp8":
        quantize_cache(graph, cache_scales)


def rank_graphs(graph: ir.Graph, options: BuildOptions, adapter: Adapter | None) -> Iterator[tuple[int, ir.Graph]]:
    """Each rank's number and finished graph. With one rank that is `graph` itself, changed in place."""
    for index in range(options.tp):
        part = shard(graph, index, options.tp)
        pack(part)
        add_adapter_slots(part, adapter, options)
        for stage, piece in enumerate(cut_stages(part, options.pp)):
            fuse(piece)
            yield stage * options.tp + index, piece
