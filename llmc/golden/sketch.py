"""Small summaries of large outputs. They are part of the golden format, so they may never change."""

import hashlib
from functools import cache

import numpy as np

from llmc.weights.recipes import Array

BUCKETS = 32
SKETCH_WIDTH = BUCKETS + 1
TOP_TOKENS = 16


@cache
def _signs(width: int) -> Array:
    return 1.0 - 2.0 * (np.frombuffer(hashlib.shake_128(b"llmc-golden").digest(width), np.uint8) & 1)


def sketch(vectors: Array) -> Array:
    """Each vector's elements, given fixed random signs and summed into buckets, then its length.

    The buckets are linear in the vector, so the distance between two sketches estimates the distance
    between their vectors, and an error in a single element shows in full.
    """
    *shape, width = vectors.shape
    signed = np.zeros((*shape, width + -width % BUCKETS))
    signed[..., :width] = vectors * _signs(width)
    buckets = signed.reshape(*shape, signed.shape[-1] // BUCKETS, BUCKETS).sum(axis=-2)
    lengths = np.linalg.norm(signed, axis=-1, keepdims=True)
    return np.concatenate([buckets, lengths], axis=-1).astype(np.float32)


def top_tokens(logits: Array) -> Array:
    return np.argsort(-logits, axis=1, kind="stable")[:, :TOP_TOKENS]


def top_logprobs(logits: Array, tokens: Array) -> Array:
    """The log-probabilities of each row's `tokens`, then that of all other tokens together."""
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    logprobs = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    others = np.exp(logprobs)
    np.put_along_axis(others, tokens, 0, axis=1)
    rest = np.log(np.maximum(others.sum(axis=1, keepdims=True), 1e-300))
    return np.concatenate([np.take_along_axis(logprobs, tokens, axis=1), rest], axis=1)
