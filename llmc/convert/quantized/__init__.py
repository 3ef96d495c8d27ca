"""Checkpoints that were published quantised."""

from pathlib import Path

from llmc.convert.checkpoint import Checkpoint
from llmc.core.weights import Weight
from llmc.graphs.config import Config


def open_checkpoint(folder: Path, config: Config, tensors: dict[str, Weight]) -> Checkpoint:
    config.unsupported("quantization_config")
    return Checkpoint(tensors, folder)
