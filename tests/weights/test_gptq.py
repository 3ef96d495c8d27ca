import numpy as np
import pytest

from llmc.weights.gptq import Compensator
from llmc.weights.matrix import Matrix
from llmc.weights.recipes import Weight
from llmc.weights.rounding import rounded

FLOAT16 = np.dtype(np.float16)


def compensated(weights, x):
    codes, scales = Compensator(x.T @ x, len(x)).round(weights, FLOAT16)
    assert codes.max() < 16
    return (codes - 8.0) * scales.astype(np.float64).repeat(32, axis=1)[:, : weights.shape[1]]


@pytest.mark.parametrize("inputs", [320, 150])
def test_products_on_fresh_inputs_err_far_less_than_with_plain_rounding(inputs):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(inputs, inputs)) / (1 + np.arange(inputs))[:, None]
    seen, fresh = (rng.normal(size=(2, 4000, inputs)) @ mixing).astype(np.float32)
    weights = rng.normal(size=(48, inputs)).astype(np.float32)
    plain = rounded(Matrix.of("w", Weight.of(weights)), "int4").widened(np.float32).data.read()
    ours, theirs = (np.square(fresh @ (w - weights).T).mean() for w in (compensated(weights, seen), plain))
    assert ours < theirs / 4


def test_inputs_that_are_always_zero_and_rows_of_zeros_do_no_harm():
    rng = np.random.default_rng(0)
    weights = rng.normal(size=(4, 64)).astype(np.float32)
    weights[0] = 0
    for live in (0, 20):
        x = (rng.normal(size=(100, 64)) * (np.arange(64) < live)).astype(np.float32)
        result = compensated(weights, x)
        assert not result[0].any() and np.linalg.norm(result - weights) < 0.2 * np.linalg.norm(weights)
