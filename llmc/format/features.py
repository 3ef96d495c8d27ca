"""The features that an engine may require, so that an llmc which lacks one refuses the engine by its name.

Whatever changes an engine's answers, and an earlier llmc would overlook, gets a line here.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from llmc.format.embedding import Embedding, TextRules

if TYPE_CHECKING:
    import onnx_ir as ir

    from llmc.format.manifest import Manifest
    from llmc.weights.matrix import Matrix

_Test = Callable[["Manifest", "ir.Graph"], bool]


def _has_op(name: str) -> _Test:
    return lambda manifest, graph: any(node.op_type == name for node in graph)


def _has_input(name: str) -> _Test:
    return lambda manifest, graph: any(value.name == name for value in graph.inputs)


def _matrices(graph: ir.Graph) -> list[Matrix]:
    found = [node.meta["projection"].matrix for node in graph if "projection" in node.meta]
    mixtures = [node.meta["mixture"] for node in graph if "mixture" in node.meta]
    return found + [matrix for mixture in mixtures for matrix in (mixture.up, mixture.down)]


def _has_narrow_weights(manifest: Manifest, graph: ir.Graph) -> bool:
    dense = [matrix for matrix in _matrices(graph) if matrix.format == "dense"]
    return any(matrix.data.dtype.name != manifest.dtype for matrix in dense)


def _has_fp8_blocks(manifest: Manifest, graph: ir.Graph) -> bool:
    return any(matrix.format == "fp8" and matrix.group < matrix.inputs for matrix in _matrices(graph))


def _is_bert_like(manifest: Manifest, graph: ir.Graph) -> bool:
    """Whether it has learned positions, or scores that are read at the first token."""
    if manifest.classifier and manifest.classifier.read_at == "first":
        return True
    readers = [use.node for value in graph.inputs if value.name == "positions" for use in value.uses()]
    return any(node.op_type == "Embed" for node in readers)


FEATURES: dict[str, _Test] = {
    "text-rules": lambda manifest, graph: manifest.text_rules != TextRules(),
    "embedding-modules": lambda manifest, graph: manifest.embedding != Embedding(),
    "more-poolings": lambda manifest, graph: manifest.pooling not in ("last", "mean", "first"),
    "16-bit-weights": _has_narrow_weights,
    "fp8-blocks": _has_fp8_blocks,
    "scale-op": _has_op("Scale"),
    "experts": _has_op("Experts"),
    "window-cache": _has_input("window_slots"),
    "bert-encoder": _is_bert_like,
    "unpositioned-token": lambda manifest, graph: manifest.unpositioned_token is not None,
    "token-types": _has_input("token_types"),
    "draft-head": _has_input("features"),
}


def required_features(manifest: Manifest, graphs: Sequence[ir.Graph]) -> list[str]:
    """Of graphs as the passes leave them."""
    return [name for name, used in FEATURES.items() if any(used(manifest, graph) for graph in graphs)]
