"""TensorRT's raw pointers and streams as torch's tensors and streams."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from llmc.ops.device import INTERPRETED


def tensor_at(pointer: int, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """A view of memory that TensorRT owns. It neither allocates nor calls CUDA, so it is safe under capture."""
    device = torch.device("cpu") if INTERPRETED else torch.device("cuda", torch.cuda.current_device())
    size = math.prod(shape) * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(pointer, device, size)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, tuple(shape))


def on_stream(handle: int) -> AbstractContextManager[Any]:
    """Kernels are launched on torch's current stream, so TensorRT's must become that."""
    if INTERPRETED:
        return nullcontext()
    stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
    current: AbstractContextManager[Any] = torch.cuda.stream(stream)
    return current
