"""The host's sampler against transformers' logits processors."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from llmc.backends.host.sampling import sample
from llmc.format.batch import REJECTED, SAMPLING, TokenMasks, empty_batch

SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.0, "top_k": 3},
    {"temperature": 1.3, "top_p": 0.6},
    {"temperature": 2.0, "top_k": 8, "top_p": 0.8, "min_p": 0.4},
]


def rows_of(count, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0):
    return np.array(
        [(row // 7, row % 7, top_k, temperature, top_p, min_p, -1) for row in range(count)], SAMPLING
    )


def chances(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    scores = torch.tensor(logits[None], dtype=torch.float64) / temperature
    filters = [
        transformers.TopKLogitsWarper(top_k or len(logits)),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    return transformers.LogitsProcessorList(filters)(None, scores).softmax(1)[0].numpy()


def on_host(logits, rows, masks=None, **columns):
    none = np.full(len(rows), -1)
    batch = replace(empty_batch(), sampling=rows, **{"given_tokens": none, "drafts": none, **columns})
    return np.array(sample(logits, batch, masks).tokens)


def assert_drawn_from(tokens, expected):
    counts, total = np.bincount(tokens, minlength=len(expected)), len(tokens)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - total * expected) <= 4 * np.sqrt(total * expected * (1 - expected)) + 1).all()


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_host_draws_follow_the_filtered_distribution(settings):
    logits = np.random.RandomState(0).standard_normal(30).astype(np.float32) * 2
    assert_drawn_from(
        on_host(np.tile(logits, (4000, 1)), rows_of(4000, **settings)), chances(logits, **settings)
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_greedy_takes_the_first_best_token_and_reports_broken_rows():
    logits = np.zeros((4, 5000), np.float32)
    logits[0, [4999]] = logits[1, [2100, 2101, 4500]] = 1
    logits[2, 3000], logits[3, 7] = np.nan, np.inf
    assert on_host(logits, rows_of(4)).tolist() == [4999, 2100, -1, -1]


def test_the_host_follows_masks_given_tokens_and_drafts():
    logits = np.tile(np.arange(40, dtype=np.float32), (6, 1))
    masks = TokenMasks(np.array([0]), np.array([[1 << 5, 1 << 2]], np.int32))
    given, drafts = np.array([-1, 7, -1, -1, -1, -1]), np.array([-1, -1, 39, 3, 39, -1])
    tokens = on_host(logits, rows_of(6), masks, given_tokens=given, drafts=drafts)
    assert tokens.tolist() == [34, 7, 39, 39, REJECTED, REJECTED]
