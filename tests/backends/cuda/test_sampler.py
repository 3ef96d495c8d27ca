"""The device's sampler against transformers' logits processors, and the rules of `Batch`."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llmc.backends.cuda.buckets import Shape
from llmc.backends.cuda.gpu import Gpu
from llmc.backends.cuda.sampler import Sampler
from llmc.backends.cuda.upload import Layout, Uploader
from llmc.format.batch import EDIT, NOT_FINITE, REJECTED, StepOutput, TokenMasks, empty_batch
from llmc.format.options import LoadOptions
from tests.backends.test_sampling import SETTINGS, assert_drawn_from, chances, rows_of
from tests.support.ops import DEVICE, KERNEL_DTYPES, gpu_tiles

pytestmark = pytest.mark.kernels
DTYPE = KERNEL_DTYPES[-1]  # bfloat16 where kernels are compiled
both_searches = pytest.mark.parametrize("spread", [False, True], ids=["whole", "spread"])
in_16_bits = pytest.mark.parametrize("dtype", [DTYPE])


def sample(logits, settings, masks=None, spread=False, dtype="float32", **fields):
    """The output, and each row's peak and widest gap. Two rows of padding follow the sampled ones."""
    gpu = Gpu(None, SimpleNamespace(dtype=dtype, kv_dtype="auto"), LoadOptions())
    rows = len(logits) + 2
    layout = Layout(Shape(rows, rows, rows, 0), [], 0)
    with gpu.active():
        padded = torch.from_numpy(np.pad(logits, [(0, 2), (0, 0)])).to(gpu.device, getattr(torch, dtype))
        uploader, sampler = Uploader(gpu, layout), Sampler(gpu, *padded.shape)
        inputs = uploader.views(layout)
        draw = sampler.bind(padded, inputs)
        draw = replace(draw, spread=spread, filtered=lambda: sampler.launch(padded, inputs, spread))
        batch = replace(
            empty_batch(), sampling=settings, **{name: np.array(x) for name, x in fields.items()}
        )
        uploader.upload(layout, batch)
        fill = sampler.sample(draw, batch, masks)
        gpu.mark()()
    gpu.close()
    fill(output := StepOutput())
    return output, sampler.cutoffs[:-2].cpu().numpy()


def noise(rows, vocabulary, dtype="float32"):
    """Logits that `dtype` holds exactly."""
    values = torch.from_numpy(np.random.RandomState(0).standard_normal((rows, vocabulary)) * 3)
    return values.to(getattr(torch, dtype)).float().numpy()


def masks_of(rows, allowed):
    padded = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)], constant_values=True)
    return TokenMasks(
        np.array(rows, np.int32), np.packbits(padded, axis=1, bitorder="little").view(np.int32)
    )


def test_draws_follow_the_distribution():
    logits, count = np.array([2.0, -9.0, 0.0, 1.0], np.float32), 150 if DEVICE == "cpu" else 20000
    output, _ = sample(np.tile(logits, (count, 1)), rows_of(count, 0.7))
    assert_drawn_from(output.tokens, chances(logits, 0.7))


@pytest.mark.parametrize("dtype", ["float32", *KERNEL_DTYPES[2:]])
def test_both_searches_keep_exactly_the_filtered_tokens_and_draw_alike(dtype):
    logits = noise(len(SETTINGS), 2500, dtype)
    rows = np.concatenate([rows_of(1, **settings) for settings in SETTINGS])
    with gpu_tiles():
        results = [sample(logits, rows, spread=spread, dtype=dtype) for spread in (False, True)]
    assert results[0][0].tokens == results[1][0].tokens
    for output, cutoffs in results:
        for row, settings, token, (peak, limit) in zip(
            logits, SETTINGS, output.tokens, cutoffs, strict=True
        ):
            kept = chances(row, **settings) > 0
            kept = row >= row[kept].min()  # transformers cuts between equal logits, and llmc keeps them all
            np.testing.assert_array_equal(peak - row <= limit, kept)
            assert kept[token]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_greedy_takes_the_first_best_token_and_reports_broken_rows():
    logits = np.zeros((4, 5000), np.float32)
    logits[0, [4999]] = logits[1, [2100, 2101, 4500]] = 1
    logits[2, 3000], logits[3, 7] = np.nan, np.inf
    with gpu_tiles():
        assert sample(logits, rows_of(4))[0].tokens == [4999, 2100, NOT_FINITE, NOT_FINITE]


@in_16_bits
def test_masks_bind_their_own_rows_and_leave_log_probabilities_alone(dtype):
    logits, rows = noise(4, 2101, dtype), rows_of(4)
    rows["top_logprobs"] = 1, -1, 0, -1
    allowed = np.zeros((3, 2101), bool)
    allowed[0, [31, 2100]] = allowed[1, 1::2] = True
    allowed[1, logits[0].argmax()] = False
    with gpu_tiles():
        output, _ = sample(logits, rows, masks_of([2, 0, 3], allowed), dtype=dtype)
    best = np.where(allowed, logits[[2, 0, 3]], -np.inf).argmax(axis=1)
    assert output.tokens == [best[1], logits[1].argmax(), best[0], NOT_FINITE]
    expected = torch.from_numpy(logits).double().log_softmax(1).numpy()
    wanted = {0: [best[1], logits[0].argmax()], 2: [best[0]]}
    assert {row: list(top) for row, top in output.logprobs.items()} == wanted
    for row, tokens in wanted.items():
        assert list(output.logprobs[row].values()) == pytest.approx(expected[row, tokens], abs=1e-5)


@both_searches
def test_top_k_counts_what_masks_and_edits_leave(spread):
    logits = np.arange(40, dtype=np.float32)[None]
    edits = np.array([(0, 39, 1, 50), (0, 36, 4, 0), (0, 3, 1, 32.5)], EDIT)
    masks = masks_of([0], np.arange(40)[None] < 38)
    _, ((peak, limit),) = sample(logits, rows_of(1, 1.0, top_k=2), masks, spread, edits=edits)
    assert (peak, limit) == (37, pytest.approx(1.5))


@in_16_bits
def test_rows_after_a_missed_draft_are_rejected_and_given_tokens_are_scored(dtype):
    logits, rows = np.tile(np.arange(40, dtype=np.float32), (10, 1)), rows_of(10)
    rows["top_logprobs"] = 0
    given = [7, -1, -1, -1, -1, -1, -1, -1, -1, -1]
    drafts = [-1, 39, 3, 39, -1, 39, 39, -1, 0, -1]
    output, _ = sample(logits, rows, dtype=dtype, given_tokens=given, drafts=drafts)
    assert output.tokens == [7, 39, 39, REJECTED, REJECTED, 39, 39, 39, 39, REJECTED]
    assert list(output.logprobs) == [0, 1, 2, 5, 6, 7, 8]
    assert output.logprobs[0] == {7: pytest.approx(7 - np.log(np.exp(np.arange(40.0)).sum()))}
