from dataclasses import replace

import numpy as np
import pytest
import torch

from llmc import LlmcError
from llmc.weights.matrix import Matrix
from llmc.weights.recipes import DTYPES, Weight
from llmc.weights.rounding import rounded

FORMATS = ["fp8", "int8", "int4"]


def weights(rows=64, columns=256):
    """Heavy tails, and rows of very different sizes."""
    rng = np.random.RandomState(0)
    return (rng.standard_t(4, (rows, columns)) * np.logspace(-3, 0, rows)[:, None]).astype(np.float32)


def round_trip(values, format, **options):
    return rounded(Matrix.of("m", Weight.of(values)), format, **options).widened(np.float32).data.read()


def test_fp8_rounds_each_row_as_torch_does():
    values = torch.from_numpy(weights())
    scale = values.abs().amax(1, keepdim=True) / 448
    expected = (values / scale).to(torch.float8_e4m3fn).float() * scale
    np.testing.assert_allclose(round_trip(values.numpy(), "fp8"), expected.numpy(), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_int8_is_within_half_a_step(dtype):
    values = weights().astype(DTYPES[dtype])
    groups = values.astype(np.float32).reshape(-1, 64)
    error = np.abs(round_trip(values, "int8").reshape(-1, 64) - groups)
    assert (error <= 0.505 * np.abs(groups).max(axis=1, keepdims=True) / 127).all()


def test_the_int4_search_beats_plain_rounding_in_every_group():
    groups = weights().reshape(-1, 32).astype(np.float64)
    step = np.take_along_axis(groups, np.abs(groups).argmax(axis=1)[:, None], axis=1) / -8
    plain, found = np.rint(groups / step).clip(-8, 7) * step, round_trip(weights(), "int4").reshape(-1, 32)
    plain_error, error = (
        (np.abs(groups) * (values - groups) ** 2).sum(axis=1) for values in (plain, found)
    )
    assert (error <= 1.001 * plain_error).all()
    assert (error / plain_error).mean() < 0.9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
@pytest.mark.parametrize(("format", "error"), [("fp8", 0.04), ("int8", 0.01), ("int4", 0.14)])
def test_zeros_specks_and_odd_widths(format, error, dtype):
    values = weights(8, 75)
    values[0], values[1], values[2, :64] = 0, 1e-38, 0
    result = round_trip(values.astype(dtype), format)
    assert not result[0].any() and not result[2, :64].any()
    assert np.linalg.norm(result - values) < error * np.linalg.norm(values)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_named(format, bad):
    values = weights()
    values[9, 9] = bad
    with pytest.raises(LlmcError, match="m holds NaN or infinity"):
        round_trip(values, format)


@pytest.mark.parametrize("format", FORMATS)
def test_rows_are_rounded_once_and_alike_in_any_order(format):
    source, read = Weight.of(weights(700, 512)), []
    counted = replace(
        source, rows=lambda start, stop: read.append(stop - start) or source.rows(start, stop)
    )
    matrix = rounded(Matrix.of("m", counted), format)
    data, scale = matrix.data.read(), matrix.scale.read()
    assert sum(read) == 700
    read.clear()
    np.testing.assert_array_equal(matrix.scale.rows(3, 699), scale[3:699])
    assert max(read) < 300  # a run of scales spans far more weights than fit in memory
    np.testing.assert_array_equal(matrix.data.rows(250, 515).view(np.uint8), data[250:515].view(np.uint8))
