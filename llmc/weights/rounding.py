"""Rounds a dense matrix to FP8 or to integers, from its weights alone and a few rows at a time."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from llmc.base.errors import LlmcError
from llmc.weights.matrix import BITS, Matrix
from llmc.weights.recipes import FLOAT8, FLOAT8_MAX, Array, Weight, cast

GROUP_SIZES = {"int4": 32, "int8": 64}
_BLOCK_ELEMENTS = 1 << 17  # a block and its temporaries stay in the processor's cache
# Where a group's largest weight may land. Past 8 it is clipped, which buys the others finer steps.
_INT4_PEAKS = (7.0, 7.5, 8.0, 8.5, 9.0)


def rounded(matrix: Matrix, format: str, positive_scales: bool = False) -> Matrix:
    """FP8 has a float32 scale per row. Integers are symmetric, with a scale of the weights' type per group."""
    named = replace(matrix, name=f"{matrix.name}:{format}")
    if format == "fp8":
        data, scale = _recipes(matrix, FLOAT8, 1, np.dtype(np.float32), _round_fp8)
        return replace(named, format=format, data=data, scale=scale)

    def round_block(block: Array) -> tuple[Array, Array]:
        return _round_integers(block, format, matrix.data.dtype, positive_scales)

    groups = np.arange(matrix.inputs) // GROUP_SIZES[format]
    codes, scale = _recipes(matrix, np.dtype(np.uint8), int(groups[-1]) + 1, matrix.data.dtype, round_block)
    return named.with_codes(format, codes, scale, None, groups)


def _recipes(
    matrix: Matrix,
    code_type: np.dtype,
    scale_count: int,
    scale_type: np.dtype,
    round_block: Callable[[Array], tuple[Array, Array]],
) -> tuple[Weight, Weight]:
    """Codes and scales come from one piece of work. The codes are written first, and leave their scales behind."""
    step = max(1, _BLOCK_ELEMENTS // matrix.inputs)
    left_behind: dict[int, Array] = {}

    def work(first: int, source: Array) -> tuple[Array, Array]:
        block = source.astype(np.float32)
        if not np.isfinite(block).all():
            raise LlmcError(f"{matrix.name} holds NaN or infinity near row {first}, so it cannot be quantised.")
        return round_block(block)

    def codes(start: int, stop: int) -> Array:
        low, high = start // step * step, min(-(-stop // step) * step, matrix.outputs)
        source, run = matrix.data.rows(low, high), np.empty((high - low, matrix.inputs), code_type)
        for offset in range(0, high - low, step):
            run[offset : offset + step], left_behind[low + offset] = work(low + offset, source[offset : offset + step])
        return run[start - low : stop - low]

    def block_scales(first: int) -> Array:
        found = left_behind.pop(first, None)
        return work(first, matrix.data.rows(first, min(first + step, matrix.outputs)))[1] if found is None else found

    def scales(start: int, stop: int) -> Array:
        low = start // step * step
        return np.concatenate([block_scales(first) for first in range(low, stop, step)])[start - low : stop - low]

    return Weight(matrix.data.shape, code_type, codes), Weight((matrix.outputs, scale_count), scale_type, scales)


def _round_fp8(block: Array) -> tuple[Array, Array]:
    scale = np.maximum(np.abs(block).max(axis=1, keepdims=True) / np.float32(FLOAT8_MAX), np.float32(1e-30))
    return (block / scale).astype(FLOAT8), scale


def _round_integers(block: Array, format: str, scale_type: np.dtype, positive: bool) -> tuple[Array, Array]:
    (rows, inputs), size, middle = block.shape, GROUP_SIZES[format], 1 << (BITS[format] - 1)
    # One group to a column, since numpy reduces across rows far faster than along short ones.
    groups = np.ascontiguousarray(np.pad(block, ((0, 0), (0, -inputs % size))).reshape(-1, size).T)
    low, high = groups.min(axis=0), groups.max(axis=0)
    peak = np.maximum(np.maximum(-low, high), np.float32(1e-30))
    if format == "int8":
        scale = peak / np.float32(middle - 1)
    else:
        # The range has one more step below zero, and a negative scale turns that towards the peak.
        peak = peak if positive else np.where(high > -low, -peak, peak)
        scale = peak * _best_int4_step(groups / peak)
    scale = cast(scale, scale_type)
    stored = scale.astype(np.float32)
    codes = np.rint(groups / np.where(stored == 0, np.float32(1), stored)).clip(-middle, middle - 1) + middle
    return codes.astype(np.uint8).T.reshape(rows, -1)[:, :inputs], scale.reshape(rows, -1)


def _best_int4_step(groups: Array) -> Array:
    """For groups with a peak of 1: round them on a few grids, fit each grid's step, and keep the least error.

    A weight's error counts in proportion to its size. Plain least squares clips the outliers that matter most,
    and on SmolLM2 did worse than no search at all.
    """
    importance = np.abs(groups)
    weighted, codes = importance * groups, np.empty_like(groups)
    best_step, best_gain = np.full(groups.shape[1], 1 / 8, np.float32), np.zeros(groups.shape[1], np.float32)
    for peak in _INT4_PEAKS:
        np.rint(np.multiply(groups, np.float32(peak), out=codes), out=codes).clip(-8, 7, out=codes)
        overlap = np.einsum("ij,ij->j", codes, weighted)
        step = overlap / np.maximum(np.einsum("ij,ij->j", np.square(codes, out=codes), importance), np.float32(1))
        gain = overlap * step  # what the fit takes off the squared error
        best_step, best_gain = np.where(gain > best_gain, step, best_step), np.maximum(gain, best_gain)
    return best_step
