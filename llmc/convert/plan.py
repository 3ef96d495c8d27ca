"""From a checkpoint to each rank's graph and the manifest, whose weights are still recipes."""

from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from llmc.convert import settings
from llmc.convert.checkpoint import Checkpoint
from llmc.convert.tables import settle_tables
from llmc.format.features import required_features
from llmc.format.graph import cache_bytes_per_token
from llmc.format.manifest import Manifest
from llmc.format.options import BuildOptions
from llmc.graphs.config import Config
from llmc.graphs.models import find_architecture
from llmc.graphs.passes import rank_graphs, transform_model
from llmc.graphs.projection import projections
from llmc.graphs.source import Source
from llmc.graphs.trace import trace
from llmc.lora.adapter import Adapter
from llmc.weights.recipes import DTYPES


@dataclass(frozen=True)
class Plan:
    manifest: Manifest
    graphs: list[ir.Graph]  # by rank
    unused: tuple[str, ...]  # starts of tensor names that may stay unclaimed


def plan(
    model: str,
    folder: Path,
    config: Config,
    source: Source,
    given: BuildOptions,
    adapter: Adapter | None = None,
    cache_scales: dict[str, tuple[float, float]] | None = None,
) -> Plan:
    options, architecture = settings.resolve(given, config), find_architecture(config)
    if isinstance(source, Checkpoint):
        architecture = settle_tables(architecture, source)
    family, body = architecture.family, architecture.config
    max_seq_len = options.max_seq_len or body.context
    block_size = settings.block_size(options.target, max_seq_len)
    traced = trace(architecture, source, DTYPES[options.dtype], max_seq_len, block_size)
    transform_model(traced.graph, options, adapter, cache_scales or {})
    matrices = [projection.matrix for _, projection in projections(traced.graph) if projection.role != "scores"]
    formats = [matrix.format for matrix in matrices if matrix.format != "dense"]
    graphs = [graph for _, graph in sorted(rank_graphs(traced.graph, options, adapter), key=lambda pair: pair[0])]
    manifest = Manifest(
        architecture=architecture.name,
        target=options.target,
        dtype=options.dtype,
        heads=traced.heads,
        layers=body.layers,
        hidden_size=body.hidden,
        vocab_size=body.vocabulary,
        parameters=traced.parameters,
        max_seq_len=max_seq_len,
        block_size=block_size,
        cache_bytes_per_token=sum(map(cache_bytes_per_token, graphs)),
        causal=traced.causal,
        pooling=options.pooling or settings.read_pooling(folder) or ("last" if traced.causal else "mean"),
        eos_token_ids=settings.read_eos_ids(folder, body),
        classifier=traced.classifier,
        quantization=max(formats, key=formats.count, default=None),
        rounds_activations=any(matrix.round_input for matrix in matrices),
        kv_dtype="fp8" if options.kv_dtype == "fp8" and traced.causal else options.dtype,
        adapter_slots=options.adapter_slots,
        adapter_rank=options.adapter_rank if options.adapter_slots else 0,
        tp=options.tp,
        pp=options.pp,
        gpu_arch=options.gpu_arch,
        source=model,
        options=given.given(),
    )
    manifest = replace(manifest, requires=required_features(manifest, graphs))
    # A tied head's copy, or a language head that this form of the model does not have.
    spare_head = f"{family.language_head}." + ("weight" if architecture.head == "language" else "")
    return Plan(manifest, graphs, (*family.unused, spare_head))
