"""The attributes of the product ops, which their kernels and lowerings read."""

from __future__ import annotations

from dataclasses import dataclass

# Quantised weights are widened this many at a time for cuBLAS.
WIDENED_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Product:
    """As the fields of `Matrix`."""

    format: str = "dense"
    round_input: int = 0


@dataclass(frozen=True)
class FoldedProduct:
    """`residual + function(Linear(norm(x)))`, each part optional.

    When `gated`, the matrix's first half is the gate and its second half the factor.
    """

    format: str = "dense"
    norm: str = ""
    eps: float = 0.0
    function: str = "identity"
    cap: float = 0.0
    gated: int = 0
