"""Zeroed memory on huge pages, which costs nothing until it is touched."""

import math
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike

from llmc.weights.recipes import Array

_HUGE_PAGE = 2 << 20
_CHUNK_BYTES = 64 << 20
_ALIGNMENT = 128  # also the least slack after an array: attention reads whole vectors


class Memory:
    """Small arrays share a mapping, which is returned to the system when the last of them goes."""

    def __init__(self) -> None:
        self._spare = np.zeros(0, np.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        padded = size + -size % _ALIGNMENT + _ALIGNMENT
        if padded > _CHUNK_BYTES // 4:
            taken = _mapped(padded)
        else:
            if padded > len(self._spare):
                self._spare = _mapped(_CHUNK_BYTES)
            taken, self._spare = self._spare, self._spare[padded:]
        return taken[:size].view(dtype).reshape(shape)

    def copy(self, array: Array, dtype: DTypeLike = np.float32) -> Array:
        held = self.zeros(array.shape, dtype)
        held[...] = array
        return held


def _mapped(size: int) -> Array:
    try:
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"Cannot reserve {size} bytes: {error}") from None
    with suppress(OSError):  # a kernel may be built without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE :][:size]
