import numpy as np
import pytest

from llmc.golden.sketch import sketch, top_logprobs, top_tokens


@pytest.mark.parametrize("width", [20, 576, 4096])
def test_sketches_keep_distances_and_lengths(width):
    first, second = np.random.RandomState(0).randn(2, 200, width) + 3
    ratios = np.linalg.norm((sketch(first) - sketch(second))[:, :-1], axis=1) / np.linalg.norm(
        first - second, axis=1
    )
    assert ratios.min() > 0.55 and ratios.max() < 1.45 and abs(ratios.mean() - 1) < 0.04
    np.testing.assert_allclose(sketch(first)[:, -1], np.linalg.norm(first, axis=1), rtol=1e-6)


def test_an_error_in_any_one_element_shows_in_full():
    np.testing.assert_array_equal(np.linalg.norm(sketch(np.eye(100))[:, :-1], axis=1), 1)


def test_top_logprobs_end_with_all_other_tokens():
    probabilities = np.arange(1, 21)[None] / 210
    logits = np.log(probabilities) + 7
    expected = np.array([*range(20, 4, -1), 1 + 2 + 3 + 4]) / 210
    np.testing.assert_allclose(np.exp(top_logprobs(logits, top_tokens(logits))[0]), expected)
