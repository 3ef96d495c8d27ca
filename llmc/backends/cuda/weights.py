"""Brings the weights file onto the device, as one buffer with a view for each tensor."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx_ir as ir
import torch

from llmc.backends.cuda.gpu import Gpu
from llmc.base.progress import progress
from llmc.format.graph_files import WEIGHTS_FILE
from llmc.ops.device import TORCH_DTYPES, carve

_PIECE_BYTES = 32 << 20
_READERS = 8


def load_weights(graph: ir.Graph, folder: Path, gpu: Gpu) -> dict[str, torch.Tensor]:
    path = folder / WEIGHTS_FILE
    size = path.stat().st_size
    blob = gpu.allocate(size, "The model", "Build with --quantize, or over several GPUs with --tp or --pp")

    def read(start: int, buffer: torch.Tensor) -> torch.Tensor:
        with path.open("rb") as file:
            file.seek(start)
            return buffer[: file.readinto(buffer.numpy().data)]

    starts = range(0, size, _PIECE_BYTES)
    buffers = [gpu.pinned(min(size, _PIECE_BYTES)) for _ in starts[:_READERS]]
    with progress("Loading weights", size) as advance, ThreadPoolExecutor(_READERS) as pool:
        for first in range(0, len(starts), _READERS):
            round_ = starts[first : first + _READERS]
            for start, piece in zip(round_, pool.map(read, round_, buffers), strict=True):
                blob[start : start + len(piece)].copy_(piece, non_blocking=True)
                advance(len(piece))
            gpu.mark()()

    weights = {}
    for name, value in graph.initializers.items():
        stored = value.const_value
        assert isinstance(stored, ir.ExternalTensor)
        weights[name] = carve(blob, stored.offset or 0, TORCH_DTYPES[stored.dtype], *stored.shape.numpy())
    return weights
