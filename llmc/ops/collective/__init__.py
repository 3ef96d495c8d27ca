"""Communication between the ranks of one stage. It has no lowering: graphs are cut around it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from llmc.ops.base import Op

if TYPE_CHECKING:
    pass


@dataclass(frozen=True)
class Collective(Op):
    kind: str
    ranks: int
