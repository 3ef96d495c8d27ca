"""The attributes of the attention ops, which their kernels and lowerings read."""

from __future__ import annotations

from dataclasses import dataclass

# Decode splits a sequence's keys among programs only while there are fewer programs than this.
MAX_SPLIT_PROGRAMS = 512
MAX_SPLITS = 32  # of one sequence
# The most query heads, over all its new tokens, that a sequence has in the kernel of `balanced.py`.
MAX_FEW_ROWS = 64


@dataclass(frozen=True)
class Heads:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int = 0
    softcap: float = 0.0


@dataclass(frozen=True)
class CachedHeads(Heads):
    k_scale: float = 1.0
    v_scale: float = 1.0
