"""Checks a graph after tracing and after each pass, so that a fault is named where it was made."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from llmc.base.errors import LlmcError
from llmc.format.batch import CACHE_GROUPS
from llmc.format.graph import inputs
from llmc.format.signature import Signature, updated_name
from llmc.ops import (
    Activation,
    Add,
    AddNorm,
    Attention,
    Embed,
    Experts,
    Linear,
    Norm,
    PagedAttention,
    Spec,
    Split,
    op_of,
)

# What is measured, its size, and the size that it must have.
_Rule = tuple[str, Any, Any]


def verify(graph: ir.Graph, after: str, whole: bool = True) -> None:
    """`whole` is false for a pipeline's stage, which computes only some of the taps."""
    fault = next(_faults(graph, whole), None)
    if fault:
        raise LlmcError(
            f"The graph is invalid after {after}: {fault}. This is a fault in llmc, or in the package "
            "that added the architecture; please report it there."
        )


def _faults(graph: ir.Graph, whole: bool) -> Iterator[str]:
    known = {*graph.inputs, *graph.initializers.values()}
    for node in graph:
        for value in inputs(node):
            if value not in known:
                yield f"{node.name} reads {value.name}, which nothing before it gives"
        yield from (f"{node.name}: {fault}" for fault in _node_faults(node))
        known.update(node.outputs)
    yield from (f"nothing gives the output {value.name}" for value in graph.outputs if value not in known)
    names = Counter(value.name for value in known)
    yield from (f"{count} values are named {name}" for name, count in names.items() if count > 1)
    signature = Signature.of(graph)
    if whole:
        yield from (f"the tap {name} is lost" for name in signature.taps if name not in names)
    yield from _signature_faults(graph, signature)


def _signature_faults(graph: ir.Graph, signature: Signature) -> Iterator[str]:
    strays = [name for name in signature.received if name not in signature.taps]
    yield from (f"no step feeds the input {name}" for name in strays)
    known = ("hidden", "logits", "scores", *signature.taps)
    yield from (f"no head reads the output {name}" for name in signature.results if name not in known)
    outputs = {value.name: value for value in graph.outputs}
    for name, cache in signature.caches.items():
        node, *others = cache.value.consumers()
        if others or outputs.get(updated_name(name)) is not node.outputs[-1]:
            yield f"{name} must be read by one attention, whose last output is {updated_name(name)}"
        group = CACHE_GROUPS[cache.group]
        if [value.name for value in inputs(node)[-2:]] != [group.table, group.slots]:
            yield f"{name} must be addressed by {group.table} and {group.slots}"


def _node_faults(node: ir.Node) -> Iterator[str]:
    op, specs = op_of(node), [value and Spec.of(value) for value in node.inputs]
    for what, found, needed in _rules(node, specs):
        if found != needed:
            yield f"{what} is {found}, not {needed}"
    stated, inferred = [Spec.of(value) for value in node.outputs], op.infer(*specs)
    if stated != inferred:
        yield f"its outputs are {stated}, and its shape rule gives {inferred}"


def _rules(node: ir.Node, specs: Sequence[Any]) -> Iterator[_Rule]:
    op, x = op_of(node), specs[0]
    if isinstance(op, Add | AddNorm) or (isinstance(op, Activation) and len(specs) > 1):
        yield "its second input", specs[1], x
    if isinstance(op, Norm | AddNorm):
        (size,) = specs[2 if isinstance(op, AddNorm) else 1].shape
        yield f"the rest of {x.shape[1]} columns in runs of {size}", x.shape[1] % size, 0
    elif isinstance(op, Linear):
        yield "its input's width", x.shape[1], node.meta["projection"].matrix.inputs
    elif isinstance(op, Embed):
        yield "the width of `embeds`", specs[1].shape[1], node.meta["projection"].matrix.inputs
    elif isinstance(op, Split):
        yield "its input's width", x.shape[1], sum(op.sizes)
    elif isinstance(op, Attention | PagedAttention):
        yield from _attention_rules(op, specs)
    elif isinstance(op, Experts):
        mixture, count = node.meta["mixture"], specs[1].shape[1]
        up, down = mixture.up, mixture.down
        yield "`up`", (up.outputs, up.inputs), (count * 2 * down.inputs, x.shape[1])
        yield "the height of `down`", down.outputs, count * x.shape[1]


def _attention_rules(op: Attention | PagedAttention, specs: Sequence[Any]) -> Iterator[_Rule]:
    q, k, v, angles, *rest = specs
    for name, spec, heads in (("q", q, op.heads), ("k", k, op.kv_heads), ("v", v, op.kv_heads)):
        yield f"the width of {name}", spec.shape[1], heads * op.head_dim
    yield "the rest of its heads in groups", op.heads % op.kv_heads, 0
    if angles:
        yield "the rotated width", angles.shape[1], min(angles.shape[1], op.head_dim)
    if isinstance(op, PagedAttention):
        _, _, heads, _, size = rest[0].shape
        yield "its cache's heads and their size", (heads, size), (op.kv_heads, op.head_dim)
