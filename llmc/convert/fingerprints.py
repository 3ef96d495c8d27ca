"""The CRC-32 of each checkpoint tensor's bytes, by which a golden tells whether the weights are its own."""

import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

import numpy as np

from llmc.base.progress import progress
from llmc.weights.recipes import Array, Weight

_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # CRC-32 keeps a polynomial's lowest power in its highest bit


class Fingerprints:
    """`tensors` are the same weights, which note the CRC of whatever is read of them. So a build reads each once."""

    def __init__(self, tensors: dict[str, Weight]) -> None:
        self._originals = tensors
        self._runs: dict[Weight, dict[int, tuple[int, int]]] = {weight: {} for weight in tensors.values()}
        noting = {weight: self._noting(weight) for weight in self._runs}
        self.tensors = {name: noting[weight] for name, weight in tensors.items()}

    def _noting(self, weight: Weight) -> Weight:
        def rows(start: int, stop: int) -> Array:
            run = weight.rows(start, stop)
            if start < stop and start not in self._runs[weight]:
                self._runs[weight][start] = stop, zlib.crc32(np.ascontiguousarray(run).view(np.uint8).data)
            return run

        return replace(weight, rows=rows)

    def of(self, names: Iterable[str]) -> dict[str, str]:
        """Reads the rows that nothing else has read."""
        names = list(names)
        total = sum(self.tensors[name].nbytes for name in names)
        found = {}
        with (
            progress("Checking the checkpoint", total) as advance,
            ThreadPoolExecutor(os.cpu_count()) as pool,
        ):
            for name, value in zip(names, pool.map(self._whole, names), strict=True):
                found[name] = f"{value:08x}"
                advance(self.tensors[name].nbytes)
        return found

    def _whole(self, name: str) -> int:
        weight, runs = self.tensors[name], self._runs[self._originals[name]]
        if not weight.nbytes:
            return 0
        count, value, start = weight.shape[0], 0, 0
        _, step = next(weight.runs())
        while start < count:
            if start not in runs:
                next_read = min((later for later in list(runs) if later > start), default=count)
                weight.rows(start, min(start + step, next_read))
            stop, crc = runs[start]
            value = _multiply(value, _shift((stop - start) * weight.nbytes // count)) ^ crc
            start = stop
        return value


def fingerprints(tensors: dict[str, Weight]) -> dict[str, str]:
    return Fingerprints(tensors).of(tensors)


def _multiply(first: int, second: int) -> int:
    """Two polynomials, modulo CRC-32's."""
    product = 0
    for bit in range(32):
        if first & (_ONE >> bit):
            product ^= second
        second = (second >> 1) ^ (_POLYNOMIAL if second & 1 else 0)
    return product


@lru_cache(maxsize=1024)
def _shift(length: int) -> int:
    """What a CRC is multiplied by when this many bytes follow its own: x to the power of their bits."""
    if length <= 1:
        return _ONE >> (8 * length)
    return _multiply(_shift(length // 2), _shift(length - length // 2))
