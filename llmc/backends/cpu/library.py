"""The compiled kernels, and the structs that they take, which are read from `kernels/ops.h`."""

import ctypes
import os
import re
from functools import cache
from typing import Any

import numpy as np

from llmc.backends.cpu.compiler import SOURCES, shared_object

Struct = ctypes.Structure

_HEADER = re.sub(r"//.*", "", (SOURCES / "ops.h").read_text())
_TYPES: dict[str, Any] = {"int": ctypes.c_int, "long": ctypes.c_long, "float": ctypes.c_float}


def _fields(declaration: str) -> list[tuple[str, Any]]:
    """Those of a line such as `const float *weight, *bias`."""
    kind, names = re.sub(r"\b(const|signed)\b", "", declaration).split(maxsplit=1)
    fields = []
    for star, name, length in re.findall(r"(\*?)(\w+)(?:\[(\d+)\])?", names):
        single = ctypes.c_void_p if star else _TYPES[kind]
        fields.append((name, single * int(length) if length else single))
    return fields


for _body, _name in re.findall(r"typedef struct \{(.*?)\} (\w+);", _HEADER, re.DOTALL):
    _declared = [field for declaration in _body.split(";")[:-1] for field in _fields(declaration)]
    _TYPES[_name] = type(_name, (Struct,), {"_fields_": _declared})

# The number of each format and function, by its name in lower case.
CODES = {
    name: code
    for names in re.findall(r"enum \w+ \{(.*?)\}", _HEADER)
    for code, name in enumerate(names.lower().replace(",", " ").split())
}


def struct(kind: str, /, **fields: Any) -> Struct:
    """An array stands for its address, and lives as long as the struct. None and absent fields are zero."""
    made: Struct = _TYPES[kind]()
    for name, value in fields.items():
        getattr(made, name)  # a misspelt field would otherwise be set and ignored
        if value is not None:
            setattr(made, name, value.ctypes.data if isinstance(value, np.ndarray) else value)
    made.kept = fields
    return made


def size_of(kind: str) -> int:
    return ctypes.sizeof(_TYPES[kind])


@cache
def load_library(instruction_set: str) -> ctypes.CDLL:
    """Loaded from memory, so that the cache's folder may be read-only or forbid execution."""
    # never closed: the loader tells libraries apart by their paths
    handle = os.memfd_create("llmc-kernels")
    with open(handle, "wb", closefd=False) as file:
        file.write(shared_object(instruction_set))
    library = ctypes.CDLL(f"/proc/self/fd/{handle}")
    pointer, number = ctypes.c_void_p, ctypes.c_long
    library.threads_bytes.argtypes, library.threads_bytes.restype = [number], number
    library.open_threads.argtypes = library.help.argtypes = [pointer, number]
    library.close_threads.argtypes = [pointer]
    library.run_calls.argtypes = [pointer, pointer, number]
    return library


class Calls:
    """Kernels with their arguments, which run one after another in a single native call."""

    def __init__(self, library: ctypes.CDLL, arguments: list[Struct]) -> None:
        """The kernel for a `PickRows` is `run_pick_rows`, and so on."""
        self._arguments = arguments
        self.table = (_TYPES["Call"] * len(arguments))()
        for call, given in zip(self.table, arguments, strict=True):
            name = "run" + re.sub("([A-Z])", r"_\1", type(given).__name__).lower()
            call.kernel = ctypes.cast(getattr(library, name), ctypes.c_void_p)
            call.arguments = ctypes.addressof(given)
