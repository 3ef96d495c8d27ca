"""Quantises weights, and settles which products round their inputs on this target."""

from dataclasses import replace

import onnx_ir as ir

from llmc.base.errors import LlmcError, warn
from llmc.format.graph import prune
from llmc.format.options import BuildOptions
from llmc.graphs.projection import Projection, projections, reproject
from llmc.weights.matrix import BITS, Matrix
from llmc.weights.recipes import DTYPES
from llmc.weights.rounding import rounded

# An output head below this share of the weights costs too little time to be worth its error.
LARGE_HEAD = 0.05
_FP8_TARGETS = ("cuda", "tensorrt")


def quantize(graph: ir.Graph, options: BuildOptions) -> None:
    linears = [(node, projection) for node, projection in projections(graph) if node.op_type == "Linear"]
    tables = [(node, projection) for node, projection in projections(graph) if node.op_type == "Embed"]
    _check_conversion({projection.matrix.format for _, projection in linears} - {"dense"}, options.quantize)
    total = sum(projection.matrix.outputs * projection.matrix.inputs for _, projection in linears)
    # A table cannot be FP8, so a tied head would be a second copy: only worth it where FP8 is faster.
    slow_fp8 = options.quantize == "fp8" and options.target not in _FP8_TARGETS
    kept = {table.matrix.name for _, table in tables} if slow_fp8 else set()
    results: dict[str, Matrix] = {}
    for node, projection in linears:
        matrix = projection.matrix
        if options.quantize and matrix.name not in kept and _is_covered(projection, total, options.quantize):
            dense = matrix.widened(DTYPES[options.dtype])
            matrix = rounded(dense, options.quantize, positive_scales=options.target == "tensorrt")
        if matrix.format != "dense":
            matrix = results[projection.matrix.name] = replace(matrix, round_input=_rounds_input(matrix, options))
            reproject(node, replace(projection, matrix=matrix))
    for node, table in tables:
        head = results.get(table.matrix.name)
        if head and head.format in BITS and head.order is None:
            reproject(node, replace(table, matrix=replace(head, origins=table.matrix.origins)))
    prune(graph)
    _explain_missing_kernel({matrix.format for matrix in results.values()}, options)


def _check_conversion(stored: set[str], wanted: str | None) -> None:
    """Rounding twice adds the errors up. Only int8 is fine enough to hold FP8 at no real cost."""
    if stored and wanted and wanted not in stored and (stored, wanted) != ({"fp8"}, "int8"):
        raise LlmcError(
            f"The checkpoint is already quantised to {' and '.join(sorted(stored))}, so --quantize {wanted} would "
            "round it twice. Leave the option out, or start from the unquantised checkpoint."
        )


def _is_covered(projection: Projection, total: int, format: str) -> bool:
    matrix = projection.matrix
    if projection.role == "scores" or matrix.format in (format, *BITS):
        return False
    return projection.role != "vocabulary" or matrix.outputs * matrix.inputs >= LARGE_HEAD * total


def _rounds_input(matrix: Matrix, options: BuildOptions) -> bool:
    """`--quantize` takes the fastest path. A checkpoint's own FP8 activations are followed in 16 bits only."""
    if matrix.format != "fp8":
        return bool(options.quantize) and options.target == "cpu"
    return _has_fp8_products(options) and options.dtype != "float32" and (bool(options.quantize) or matrix.round_input)


def _has_fp8_products(options: BuildOptions) -> bool:
    return options.target in _FP8_TARGETS and (options.capability or 89) >= 89


def _explain_missing_kernel(formats: set[str], options: BuildOptions) -> None:
    if "fp8" not in formats or _has_fp8_products(options) or options.target == "tensorrt":  # which speaks for itself
        return
    if options.target == "cuda":
        warn(
            f"{options.gpu_arch} has no FP8 tensor cores, which start at sm_89. The weights stay FP8 and are widened "
            f"to {options.dtype} for each product, so decoding gains and prefill does not."
        )
    else:
        warn(
            f"The {options.target} target has no FP8 product. The weights stay FP8 and are widened to {options.dtype} "
            "at every step, which is slow. For speed build with --quantize int8."
        )
