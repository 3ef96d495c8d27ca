"""Reads a PEFT LoRA adapter."""

from dataclasses import dataclass
from pathlib import Path

from llmc.core.errors import LlmcError


@dataclass(frozen=True)
class Adapter:
    folder: Path


def read_adapter(folder: Path) -> Adapter:
    raise LlmcError("Adapters are not implemented yet.")
