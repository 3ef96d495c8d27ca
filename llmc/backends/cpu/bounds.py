"""What the kernels take on trust about a step's integers. Each is checked before they run."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from llmc.base.errors import LlmcError
from llmc.weights.recipes import Array

BLOCK_TOKENS = 16


def refusal(problem: str) -> LlmcError:
    return LlmcError(f"The cpu target was given a step in which {problem}.")


@dataclass(frozen=True)
class Between:
    """The values of input `name` lie from `least` up to `end`, which may be a symbolic size."""

    name: str
    least: int
    end: int | str

    def check(self, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> None:
        values = feeds[self.name]
        end = sizes[self.end] if isinstance(self.end, str) else self.end
        if values.size and (values.min() < self.least or values.max() >= end):
            raise refusal(f"`{self.name}` is not between {self.least} and {end - 1}")


@dataclass(frozen=True)
class Embeddable:
    """Each negative token has its row of embeddings. A token beyond the table reads nothing."""

    tokens: str
    embeds: str

    def check(self, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> None:
        if feeds[self.tokens].min(initial=0) < -len(feeds[self.embeds]):
            raise refusal(f"`{self.tokens}` names a row that `{self.embeds}` lacks")


@dataclass(frozen=True)
class Sequences:
    """The sequences divide the tokens among them, and each fits its row of the block table."""

    tokens: int | str
    query_starts: str
    context_lens: str | None = None
    block_table: str | None = None

    def check(self, feeds: Mapping[str, Array], sizes: Mapping[str, int]) -> None:
        starts = feeds[self.query_starts].astype(np.int64)
        tokens = sizes[self.tokens] if isinstance(self.tokens, str) else self.tokens
        counts = starts[1:] - starts[:-1]
        if not len(starts) or starts[0] or starts[-1] != tokens or counts.min(initial=0) < 0:
            raise refusal(f"`{self.query_starts}` does not rise from 0 to {tokens}")
        if self.context_lens and self.block_table:
            lengths, table = feeds[self.context_lens], feeds[self.block_table]
            if not len(counts) == len(lengths) == len(table):
                raise refusal("the inputs disagree on the number of sequences")
            if (lengths < counts).any() or lengths.max(initial=0) > table.shape[1] * BLOCK_TOKENS:
                raise refusal(f"`{self.context_lens}` does not fit the new tokens and `{self.block_table}`")


Bound = Between | Embeddable | Sequences
