"""Attention over flat, unpadded tokens: causal over a paged cache, or bidirectional with none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from onnx_ir import Value

from llmc.ops.attention.lowering import lower_bidirectional, lower_paged
from llmc.ops.attention.settings import MAX_FEW_ROWS, MAX_SPLIT_PROGRAMS, CachedHeads, Heads
from llmc.ops.base import Launch, Op, Spec
from llmc.ops.emitter import Lowering

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Attention(Heads, Op):
    """Rotates q and k by any `angles`. A token sees its own sequence, or `window` tokens of it each way."""

    def infer(self, q: Spec, k: Spec, v: Spec, angles: Spec | None, query_starts: Spec) -> list[Spec]:
        return [q]

    def lower(self, b: Lowering, *inputs: Value) -> Sequence[Value]:
        return [lower_bidirectional(b, self, *inputs)]

    def scratch_bytes(self, q: Spec, k: Spec, *rest: Spec) -> int:
        return int(q.shape[0] * (q.shape[1] + k.shape[1]) * q.dtype.itemsize)

    def launch(self, outputs: Sequence[Tensor], scratch: Tensor, *inputs: Tensor) -> None:
        from llmc.ops.attention.prefill import bidirectional

        bidirectional(self, outputs[0], scratch, *inputs)


@dataclass(frozen=True)
class PagedAttention(CachedHeads, Op):
    """Rotates q and k, writes k and v to their slots, and lets a token see the last `window` up to itself.

    The cache is `[blocks, 2, kv_heads, block_size, head_dim]` and is updated in place; an FP8 cache holds
    keys and values divided by their scales. With as many tokens as sequences, each sequence has one.
    No block is read that lies wholly behind the window of a sequence's first new token.
    """

    in_place: ClassVar[dict[int, int]] = {1: 4}

    def infer(
        self,
        q: Spec,
        k: Spec,
        v: Spec,
        angles: Spec | None,
        cache: Spec,
        query_starts: Spec,
        context_lens: Spec,
        block_table: Spec,
        slots: Spec,
    ) -> list[Spec]:
        return [q, cache]

    def lower(self, b: Lowering, *inputs: Value) -> Sequence[Value]:
        return lower_paged(b, self, *inputs)

    def scratch_bytes(self, q: Spec, *rest: Spec) -> int:
        tokens, group = q.shape[0], self.heads // self.kv_heads
        rows = max(group, min(tokens * group, MAX_FEW_ROWS))
        partial_results = 2 * max(MAX_SPLIT_PROGRAMS, self.kv_heads) * rows * (self.head_dim + 1) * 4
        return int(max(tokens * q.shape[1] * q.dtype.itemsize, partial_results + 8 * tokens))

    def launch(self, outputs: Sequence[Tensor], scratch: Tensor, *inputs: Tensor, **how: Any) -> None:
        from llmc.ops.attention.decode import decode
        from llmc.ops.attention.prefill import prefill

        q, *_, context_lens, _, _ = inputs
        if len(q) != len(context_lens):
            prefill(self, outputs[0], scratch, *inputs)
        decode(self, outputs[0], scratch, *inputs, **how)

    def _launch_balanced(
        self, outputs: Sequence[Tensor], scratch: Tensor, *inputs: Any, **how: Any
    ) -> None:
        from llmc.ops.attention.balanced import balanced

        balanced(self, outputs[0], scratch, *inputs, **how)

    def candidates(self, queries: int, q: Tensor, *inputs: Tensor) -> dict[str, Launch]:
        cache = inputs[3]
        found: dict[str, Launch] = {}
        if queries == 1 or queries * self.heads <= MAX_FEW_ROWS * self.kv_heads:
            found["balanced"] = partial(self._launch_balanced, queries=queries)
        halves_fit = self.head_dim > 16 and self.head_dim % 2 == 0
        if cache.element_size() == 1 and q.element_size() == 2 and halves_fit:
            plain = {"even": self.launch, **found}
            found |= {f"{name}, in pairs": partial(launch, pairs=True) for name, launch in plain.items()}
        return found
