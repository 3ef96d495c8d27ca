"""Opens safetensors and PyTorch files as lazy weights, trusting nothing in their headers.

The safetensors library maps a whole file, whose pages then count as resident, and its numpy side
has no FP8. Reading runs of rows with `pread` keeps a build's memory flat.
"""

import math
import os
import zipfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from llmc.base.errors import LlmcError, brief
from llmc.base.extras import require
from llmc.base.files import parse_json, read_start
from llmc.weights.recipes import BFLOAT16, FLOAT8, Array, Weight

MAX_HEADER_BYTES = 100 << 20
_SAFETENSORS_DTYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": BFLOAT16,
    "F8_E4M3": FLOAT8,
    "I64": np.int64,
    "I32": np.int32,
    "I16": np.int16,
    "I8": np.int8,
    "U8": np.uint8,
    "BOOL": np.bool_,
}


def open_tensors(path: Path) -> dict[str, Weight]:
    """Every tensor in the file, by name. A scalar has the shape `(1,)`."""
    return _open_safetensors(path) if path.suffix == ".safetensors" else _open_torch(path)


def _damaged(path: Path, cause: str) -> LlmcError:
    return LlmcError(f"{path} is truncated or damaged: {cause}. Download or copy it again.")


def _stored(path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Weight:
    row_bytes = math.prod(shape[1:]) * dtype.itemsize

    def rows(start: int, stop: int) -> Array:
        run = np.empty((stop - start) * row_bytes, np.uint8)
        with path.open("rb") as file:
            file.seek(offset + start * row_bytes)
            if file.readinto(run.data) != len(run):
                raise _damaged(path, "it shrank while it was being read")
        return run.view(dtype).reshape(stop - start, *shape[1:])

    return Weight(shape, dtype, rows)


def _open_safetensors(path: Path) -> dict[str, Weight]:
    header_bytes = int.from_bytes(read_start(path, 64)[:8], "little")
    data_bytes = path.stat().st_size - 8 - header_bytes
    if data_bytes < 0 or header_bytes > MAX_HEADER_BYTES:
        raise _damaged(path, f"its header claims {header_bytes} bytes")
    header = parse_json(read_start(path, 8 + header_bytes)[8:], f"The header of {path}")
    if not isinstance(header, dict):
        raise _damaged(path, "its header is not a JSON object")
    header.pop("__metadata__", None)
    tensors, spans = {}, []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(start), int(stop)]} if all(
                type(size) is int and size >= 0 for size in shape
            ):
                if kind not in _SAFETENSORS_DTYPES:
                    raise LlmcError(f"Tensor {name} in {path} has the unsupported type {brief(kind)}.")
                dtype = np.dtype(_SAFETENSORS_DTYPES[kind])
            case _:
                raise _damaged(path, f"the entry for {name} is malformed")
        if stop - start != math.prod(shape) * dtype.itemsize:
            raise _damaged(path, f"the bytes of {name} do not match its shape {brief(shape)}")
        if start < 0 or stop > data_bytes:
            raise _damaged(path, f"{name} lies beyond the end of the file")
        spans.append((start, stop, name))
        tensors[name] = _stored(path, 8 + header_bytes + start, tuple(shape) or (1,), dtype)
    spans.sort()
    for (_, end, name), (start, _, other) in pairwise(spans):
        if start < end:
            raise _damaged(path, f"{name} and {other} overlap")
    return tensors


def _open_torch(path: Path) -> dict[str, Weight]:
    read_start(path, 64)
    torch = require("torch", "torch", f"Reading {path.name}")
    # On the meta device torch reads no data and notes where each storage lies. The format from
    # before torch 1.6 has no such index, and is read whole.
    indexed = zipfile.is_zipfile(path)
    try:
        state = torch.load(os.fspath(path), map_location="meta" if indexed else "cpu", weights_only=True)
    except Exception as error:
        raise LlmcError(
            f"{path} is truncated, damaged, or holds more than weights ({type(error).__name__}). "
            "llmc runs no pickled code: download it again, or convert it to safetensors."
        ) from None
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(tensor, torch.Tensor) for name, tensor in state.items()
    ):
        raise LlmcError(f"{path} is not a plain dictionary of tensors. Save the model's state_dict alone.")
    return {name: _torch_weight(path, name, tensor) for name, tensor in state.items()}


def _torch_weight(path: Path, name: str, tensor: Any) -> Weight:
    import torch

    known = {np.dtype(dtype).name: np.dtype(dtype) for dtype in _SAFETENSORS_DTYPES.values()}
    dtype = known.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or tensor.layout != torch.strided:
        raise LlmcError(
            f"Tensor {name} in {path} has the unsupported type {tensor.dtype}, {tensor.layout}."
        )
    shape = tuple(tensor.shape) or (1,)
    if not tensor.is_meta:
        return Weight.of(tensor.detach().reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(shape))
    storage = tensor.untyped_storage()
    offset = getattr(storage, "_checkpoint_offset", None)
    if offset is None or offset + storage.nbytes() > path.stat().st_size:
        raise _damaged(path, f"the data of {name} is not in it")
    offset += tensor.storage_offset() * dtype.itemsize
    if tensor.is_contiguous():
        return _stored(path, offset, shape, dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, tensor.stride(), strict=True))
    flat, strides = _stored(path, offset, (span,), dtype), [s * dtype.itemsize for s in tensor.stride()]

    def rows(start: int, stop: int) -> Array:
        return np.ndarray(shape, dtype, flat.read().view(np.uint8), strides=strides)[start:stop].copy()

    return Weight(shape, dtype, rows)
