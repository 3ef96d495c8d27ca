"""Traces a config and its weights into a graph: the family's body, then the heads of its form."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from llmc.format.graph import mark_taps, prune
from llmc.format.manifest import Classifier
from llmc.graphs.config import Config
from llmc.graphs.heads import add_hidden, add_logits, add_scores
from llmc.graphs.models import Architecture
from llmc.graphs.module import Module, Tracer
from llmc.graphs.source import Source


@dataclass(frozen=True)
class Traced:
    graph: ir.Graph
    heads: list[str]
    classifier: Classifier | None
    causal: bool
    parameters: int


def trace(
    architecture: Architecture, source: Source, dtype: np.dtype[Any], max_seq_len: int, block_size: int
) -> Traced:
    family, config = architecture.family, architecture.config
    _refuse_variants(config)
    root = Module(Tracer(source, dtype, max_seq_len, block_size))
    bodies = [root[prefix] for prefix in family.prefixes]
    body = next((body for body in bodies if source.has(body[family.embedding].name)), bodies[0])
    state = family.body(body, config)

    hidden = add_hidden(root, state)
    heads, classifier = ["embed", "hidden"], None
    if architecture.head == "language":
        add_logits(root, state, config, family)
        heads = ["generate", "logits", *heads]
    elif architecture.head != "none":
        classifier = add_scores(root, hidden, config, architecture.head)
        heads = ["classify", *heads]
    graph = root.tracer.graph
    mark_taps(graph, root.tracer.taps)
    prune(graph)
    causal = all(node.op_type != "Attention" for node in graph)
    return Traced(graph, heads, classifier, causal, root.tracer.parameters)


def _refuse_variants(config: Config) -> None:
    """Keys with which derived models change the computation while keeping a known class name."""
    config.unsupported("use_bidirectional_attention", "clip_qkv", "use_mrope", "dual_chunk_attention_config")
    if not config.flag("is_causal", True):
        config.refuse("is_causal", "true, since bidirectional decoders are not implemented")
