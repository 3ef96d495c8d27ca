"""The padded sizes for which steps are captured ahead of time."""

from typing import NamedTuple

import numpy as np

from llmc.format.batch import Batch
from llmc.format.manifest import Manifest

# Beyond this a step keeps the GPU busy for longer than the host takes to launch it.
MAX_CAPTURED_TOKENS = 1024
_FEW = 16
DEFAULT_TOKENS, DEFAULT_SEQUENCES = 8192, 1024  # in a step


class Shape(NamedTuple):
    tokens: int
    sequences: int
    logit_count: int
    hidden_count: int

    @staticmethod
    def of(batch: Batch) -> "Shape":
        return Shape(len(batch.token_ids), len(batch.context_lens), len(batch.logit_rows), len(batch.hidden_rows))

    @property
    def decodes(self) -> bool:
        return self.tokens == self.sequences == self.logit_count and not self.hidden_count


def largest_shape(manifest: Manifest, tokens: int, sequences: int) -> Shape:
    """An encoder's prompt is never chunked, so its step holds the longest."""
    tokens = tokens if manifest.causal else max(tokens, manifest.max_seq_len)
    return Shape(tokens, sequences, sequences, tokens)


def _ladder(first: int, last: int) -> list[int]:
    """Doubles up to 16, then grows by at most a quarter where products stop being free."""
    sizes = [first]
    while sizes[-1] < last:
        size = sizes[-1]
        sizes.append(size + (size if size < 16 else 16 if size < 128 else 1 << (size.bit_length() - 3)))
    return [min(size, last) for size in sizes]


def captured_shapes(tokens: int, sequences: int, generates: bool) -> list[Shape]:
    """Decode steps, mixed prefill and decode steps, and pooling steps, each from small to large."""
    mixed = [(size, min(size - 1, sequences)) for size in _ladder(16, min(tokens, MAX_CAPTURED_TOKENS)) if size > 1]
    pooling = [Shape(size, count, 0, size) for size, count in mixed if size.bit_count() == 1 or not generates]
    if not generates:
        return pooling
    decode = [Shape(size, size, size, 0) for size in _ladder(1, min(tokens, sequences))]
    # A prompt that arrives alone should not pay for the logits of a full batch.
    few = [Shape(size, _FEW, _FEW, 0) for size, count in mixed if count > 4 * _FEW]
    rest = [Shape(size, count, count, 0) for size, count in mixed]
    return decode + sorted(few + rest) + pooling


def choose(shapes: list[Shape], batch: Batch) -> Shape | None:
    """The smallest captured shape that holds the batch and computes no head it does not want."""
    need = Shape.of(batch)
    decodes = need.decodes and np.array_equal(batch.logit_rows, batch.query_starts[:-1])
    for shape in shapes:
        if (
            shape.tokens >= need.tokens
            and shape.decodes == decodes
            and all(have >= want and bool(have) == bool(want) for have, want in zip(shape, need, strict=True))
        ):
            return shape
    return None
