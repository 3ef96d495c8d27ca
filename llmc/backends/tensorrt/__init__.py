"""The tensorrt target: pieces of the graph become TensorRT engines, which run as steps of the cuda executor."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from llmc.backends.tensorrt.compile import compile_engines
from llmc.backends.tensorrt.library import choose_library
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions

if TYPE_CHECKING:
    from llmc.backends.cuda.gpu import Gpu
    from llmc.backends.cuda.resident import Resident

__all__ = ["choose_library", "compile_engines", "load_model"]


def load_model(folder: Path, manifest: Manifest, options: LoadOptions, gpu: Gpu) -> Resident:
    """`folder` is one rank's."""
    from llmc.backends.tensorrt.load import load  # imports torch, which a build can do without

    return load(folder, manifest, options, gpu)
