"""Every op's lowering and kernel against a float64 formula."""

from dataclasses import replace

import numpy as np
import pytest

from llmc.ops import Activation, Linear, Split
from llmc.ops.linear.fused import FusedLinear
from llmc.weights.recipes import FLOAT8
from tests.ops.cases import CASES
from tests.ops.formulas import FORMULAS
from tests.support.ops import KERNEL_DTYPES, assert_close, gpu_tiles, launched, lowered, rounded, widened


def check(run, op, inputs, dtype):
    inputs = rounded(inputs, dtype)
    for actual, expected in zip(run(op, inputs), FORMULAS[op.op_type](op, *widened(inputs)), strict=True):
        first = actual.ndim == 5  # block 0 of a cache takes whatever is to be thrown away
        assert_close(actual[first:], expected[first:], dtype)


@pytest.mark.parametrize("name", [name for name, (op, _) in CASES.items() if not isinstance(op, FusedLinear)])
def test_lowering(name):
    check(lowered, *CASES[name], "float32")


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("name", [name for name, (op, _) in CASES.items() if not isinstance(op, Split)])
def test_kernel(name, dtype):
    with gpu_tiles():
        check(launched, *CASES[name], dtype)


@pytest.mark.kernels
@pytest.mark.parametrize("tokens", [1, 5, 300])
def test_fp8_weights_are_read_as_bytes_before_sm_89(tokens):
    with gpu_tiles(capability=80):
        check(launched, *CASES[f"linear-fp8-{tokens}"], "float32")


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["rms", "add-layer", "gated"])
def test_rows_rounded_to_fp8(name):
    op, inputs = CASES[name]
    inputs = rounded(inputs, "float32")
    codes, scales, *_ = launched(replace(op, fp8=1), inputs)
    expected = FORMULAS[op.op_type](op, *widened(inputs))[0]
    assert_close(scales[:, 0], np.abs(expected).max(axis=1) / 448, "float32")
    np.testing.assert_allclose(codes, expected / scales, rtol=2**-4, atol=2**-10)  # half a step of E4M3


@pytest.mark.kernels
def test_every_fp8_code_is_written_and_read_exactly():
    codes = np.delete(np.arange(256, dtype=np.uint8), [127, 255]).view(FLOAT8)
    ladder = np.sort(codes.astype(np.float32))
    between = np.concatenate([ladder, *(ladder[:-1] + share * np.diff(ladder) for share in (0.25, 0.5, 0.75))])
    written, _ = launched(Activation("identity", fp8=1), [between[None]])
    np.testing.assert_array_equal(written[0], between.astype(FLOAT8).astype(np.float64))
    ones = np.ones((254, 1), np.float32)
    (read,) = launched(Linear("fp8"), [ones[:1], codes[:, None], None, ones])
    np.testing.assert_array_equal(read[0], codes.astype(np.float64))


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["decode", "prefill", "decode-window", "prefill-window"])
def test_attention_never_reads_a_slot_that_is_not_the_sequences(name):
    op, inputs = CASES[name]
    *head, cache, starts, lengths, table, slots = rounded(inputs, "float32")
    poisoned, table = np.full_like(cache, np.nan), table.copy()
    for blocks, cached in zip(table, lengths - np.diff(starts), strict=True):
        first = max(0, cached - op.window + 1) if op.window else 0
        blocks[: first // 16] = 0  # given back
        seen = np.arange(first, cached)
        held = blocks[seen // 16], slice(None), slice(None), seen % 16
        poisoned[held] = cache[held]
    expected = FORMULAS["PagedAttention"](op, *widened([*head, cache]), starts, lengths, table, slots)[0]
    for run in (launched, lowered):
        assert_close(run(op, [*head, poisoned, starts, lengths, table, slots])[0], expected, "float32")
