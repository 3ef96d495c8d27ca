"""Every step that is small enough finds a captured shape, and not a much larger one."""

import numpy as np
import pytest

from llmc.backends.cuda.buckets import Shape, captured_shapes, choose
from llmc.format.batch import empty_batch

SHAPES = captured_shapes(8192, 1024, generates=True)


def step(lengths):
    batch, starts = empty_batch(), np.cumsum([0, *lengths])
    batch.token_ids, batch.context_lens = np.zeros(starts[-1]), np.array(lengths)
    batch.query_starts, batch.logit_rows = starts, starts[1:] - 1
    return batch


@pytest.mark.parametrize("count", [1, 2, 3, 17, 129, 1000, 1024])
def test_decode(count):
    shape = choose(SHAPES, step([1] * count))
    assert shape.decodes and count <= shape.tokens <= max(1.25 * count, count + 15)


def test_prefill():
    assert choose(SHAPES, step([1000])) == Shape(1024, 16, 16, 0)
    assert choose(SHAPES, step([100] + [1] * 20)) == Shape(128, 127, 127, 0)
    assert choose(SHAPES, step([2])) == Shape(16, 15, 15, 0)
    assert choose(SHAPES, step([1025])) is None
