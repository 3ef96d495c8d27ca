"""Stores keys and values as FP8."""

from dataclasses import replace as changed

import onnx_ir as ir

from llmc.base.errors import LlmcError, some, warn
from llmc.format.graph import caches, inputs, prune, replace
from llmc.ops import PagedAttention, op_of


def quantize_cache(graph: ir.Graph, scales: dict[str, tuple[float, float]]) -> None:
    """`scales` holds the checkpoint's key and value scales by attention module. Others get 1."""
    modules = {str(cache.name).removeprefix("cache.") for cache in caches(graph)}
    if not modules:
        warn("This model has no cache, so --kv-dtype fp8 changes nothing.")
        return
    if unusable := sorted(module for module, pair in scales.items() if module not in modules or 0 in pair):
        raise LlmcError(
            f"The checkpoint's cache scales for {some(unusable)} are zero, or belong to no attention layer. "
            "Calibrate it again, or leave out --kv-dtype fp8."
        )
    for node in list(graph):
        op = op_of(node)
        if isinstance(op, PagedAttention):
            cache = inputs(node)[4]
            cache.dtype = ir.DataType.FLOAT8E4M3FN
            k_scale, v_scale = scales.get(str(cache.name).removeprefix("cache."), (1.0, 1.0))
            scaled = changed(op, k_scale=k_scale, v_scale=v_scale).node(*node.inputs, before=node)
            replace(node.outputs, scaled.outputs)
    prune(graph)
