import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from llmc.weights.matrix import BITS, Matrix, join
from llmc.weights.recipes import Weight


def stored_product(matrix, x):
    """`x @ matrix.T` in float64, from the layout as `Matrix` documents it."""
    codes = matrix.data.read().astype(np.float64)
    if matrix.format == "int4":
        codes = np.stack([codes % 16, codes // 16], axis=-1).reshape(len(codes), -1)
    zero = (
        matrix.zero.read().repeat(matrix.group, axis=1) if matrix.zero else 2 ** (BITS[matrix.format] - 1)
    )
    values = (codes - zero) * matrix.scale.read().repeat(matrix.group, axis=1)
    return (x if matrix.order is None else x[:, matrix.order]) @ values.T


@given(
    st.sampled_from(list(BITS)),
    st.integers(2, 300),
    st.integers(1, 160),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_any_grouping_survives_sorting_cutting_and_joining(
    format, inputs, size, scattered, symmetric, data
):
    rng, levels = np.random.RandomState(inputs), 2 ** BITS[format]
    groups = rng.permutation(np.arange(inputs) // size) if scattered else np.arange(inputs) // size
    codes = rng.randint(levels, size=(6, inputs)).astype(np.uint8)
    scale = rng.uniform(-1, 1, (6, groups.max() + 1)).astype(np.float32)
    zero = np.full(scale.shape, levels // 2) if symmetric else rng.randint(levels, size=scale.shape)
    values = (codes - zero[:, groups]) * scale[:, groups].astype(np.float64)
    zeros = None if symmetric else Weight.of(zero.astype(np.uint8))
    matrix = Matrix.of("m", Weight.of(codes)).with_codes(
        format, Weight.of(codes), Weight.of(scale), zeros, groups
    )

    start = data.draw(st.integers(0, inputs - 1))
    stop, rows = data.draw(st.integers(start + 1, inputs)), rng.permutation(6)
    halves = [matrix.take_rows(part, "").take_columns(start, stop) for part in (rows[:2], rows[2:])]
    assert halves[0].joins(halves[1])
    for result, expected in ((matrix, values), (join(halves), values[rows, start:stop])):
        assert result.group in (16, 32, 64, 128)
        np.testing.assert_allclose(stored_product(result, np.eye(result.inputs)).T, expected, rtol=1e-12)
        np.testing.assert_allclose(result.widened(np.float32).data.read(), expected, rtol=1e-6)
