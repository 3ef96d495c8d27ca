"""Lora's lowering and kernels against a float64 formula."""

import numpy as np
import pytest

from llmc.ops import Lora
from tests.support.ops import KERNEL_DTYPES, assert_close, gpu_tiles, launched, lowered, rounded, widened


def case(adapters, slots, rank, inputs, sizes, ids=None, first=0):
    rng = np.random.RandomState(0)
    tokens = 3 if adapters is None else len(adapters)
    x = rng.randn(tokens, inputs) if ids is None else np.array(ids, np.int32)
    down = rng.randn(slots, len(sizes) * rank, inputs) / np.sqrt(inputs if ids is None else 1)
    ups = [rng.randn(slots, rank, size) / np.sqrt(rank) for size in sizes]
    chosen = None if adapters is None else np.array(adapters, np.int32)
    return Lora(first), [rng.randn(tokens, sum(sizes)), x, chosen, down, *ups]


def formula(op, y, x, adapters, down, *ups):
    if x.ndim == 1:
        x = (x[:, None] - op.first == np.arange(down.shape[2])).astype(np.float64)
    y = y.copy()
    for token, slot in enumerate([0] * len(y) if adapters is None else adapters):
        if slot >= 0:
            lows = np.split(down[slot] @ x[token], len(ups))
            y[token] += np.concatenate([low @ up[slot] for low, up in zip(lows, ups, strict=True)])
    return y


CASES = {
    "qkv": case([2, -1, 0, 2], 3, 5, 40, [70, 9, 20]),
    "five-parts": case([1, 0], 2, 4, 16, [8, 70, 9, 20, 5]),
    "gate-up": case([1], 2, 16, 2100, [24, 24]),
    "two-token-tiles": case([1, -1, 1] * 23, 2, 4, 70, [130]),
    "two-groups-of-slots": case([9, 0, 9], 10, 8, 16, [16]),
    "two-rank-tiles": case([0, 0], 1, 72, 16, [8, 8]),
    "no-adapter": case([-1, -1], 2, 4, 16, [16]),
    "built-in": case(None, 1, 3, 24, [16, 8, 8]),
    "embed": case([1, 0, 1, -1, 0], 2, 4, 40, [24], ids=[3, 39, -2, 7, 0]),
    "embed-shard": case([0, 0, 1, 1, 0], 2, 4, 16, [24], ids=[15, 16, 31, 32, -1], first=16),
}


@pytest.mark.parametrize("name", CASES)
def test_lowering(name):
    op, inputs = CASES[name]
    inputs = rounded(inputs, "float32")
    assert_close(lowered(op, inputs)[0], formula(op, *widened(inputs)), "float32")


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_kernels(name, dtype):
    op, inputs = CASES[name]
    inputs = rounded(inputs, dtype)
    with gpu_tiles():
        assert_close(launched(op, inputs)[0], formula(op, *widened(inputs)), dtype)


@pytest.mark.kernels
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("run", [launched, lowered])
def test_a_token_that_overflows_harms_no_other(run):
    op, inputs = CASES["qkv"]
    inputs = rounded(inputs, "float32")
    expected = formula(op, *widened(inputs))
    inputs[1][0] = np.inf
    assert_close(run(op, inputs)[0][1:], expected[1:], "float32")
