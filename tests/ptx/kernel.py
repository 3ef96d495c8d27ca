"""Runs a kernel's PTX on host memory. The instructions are in machine/, which is compiled on first use."""

import ctypes
import hashlib
import re
import struct
import subprocess
import threading
from array import array
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from tests.ptx.parser import parse
from tests.ptx.registers import Registers

CACHE = Path("~/.triton/llmc-ptx").expanduser()
_SOURCES = Path(__file__).with_name("machine")
_COMPILE = [
    *("g++", "-std=c++20", "-O2", "-march=native", "-ftree-vectorize", "-fwrapv", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-Wno-psabi"),
]
_ONE_AT_A_TIME = threading.Lock()


class KernelFault(AssertionError):
    """Something that a GPU would refuse, or get wrong without a word."""


class Span(NamedTuple):
    """The memory that a pointer argument may reach."""

    start: int
    size: int
    scrap: int = 0  # programs may race to write this many bytes at its start


class _Launch(ctypes.Structure):
    _fields_ = (
        ("code", ctypes.c_void_p),
        ("grid", ctypes.c_uint32 * 3),
        *((name, ctypes.c_uint32) for name in ("warps", "shared_bytes", "dependent", "rows")),
        *((name, ctypes.c_uint32) for name in ("constant_count", "argument_count")),
        *((name, ctypes.c_char_p) for name in ("constants", "parameters", "arguments")),
    )


@cache
def machine():
    processor = subprocess.check_output([*_COMPILE, "-E", "-dM", "-xc++", "/dev/null"])
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    path = CACHE / f"{hashlib.sha256(processor + sources).hexdigest()[:16]}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            link = [
                "-shared",
                "-fPIC",
                "-fvisibility-inlines-hidden",
                "-Wl,-Bsymbolic,-soname,libcuda.so.1",
            ]
            subprocess.run(
                [*_COMPILE, *link, _SOURCES / "launch.cpp", "-o", path.with_suffix(".new")], check=True
            )
            path.with_suffix(".new").replace(path)
    library = ctypes.CDLL(str(path))
    library.new_code.restype = ctypes.c_void_p
    library.append.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int
    library.append.restype = ctypes.c_bool
    library.launch.restype = ctypes.c_char_p
    library.foreign_write.argtypes = ctypes.c_uint64, ctypes.c_uint64
    return library


def note_other_work(written=Span(0, 0)):  # noqa: B008
    """Something other than a Triton kernel ran last, so no earlier kernel is still running."""
    with _ONE_AT_A_TIME:
        machine().foreign_write(written.start, written.size)


def _words(values):
    return array("Q", [value % 2**64 for value in values]).tobytes()


def _address(number, span):
    """Where a kernel sees its argument of that number: see GlobalMemory."""
    return ((number + 1) << 40) + (1 << 39) + span.start % 1024


class Kernel:
    def __init__(self, ptx):
        listing = parse(ptx)
        self.name, self._types = listing.name, list(listing.parameters.values())
        self._sources = {instruction.line: instruction.source for instruction in listing.instructions}
        self._tables = {name: np.frombuffer(data, np.uint8).copy() for name, data in listing.tables.items()}
        self._table_spans = {
            name: Span(table.ctypes.data, table.nbytes) for name, table in self._tables.items()
        }
        addresses = {
            name: _address(number, span) for number, (name, span) in enumerate(self._table_spans.items())
        }
        registers = Registers(listing, addresses)
        rows, self._row_count, self._constants = registers.rows, registers.row_count, registers.constants
        self._code = machine().new_code()
        unknown = set()
        for step in listing.instructions:
            fields = [rows.get(step.guard, -1), step.negated, listing.labels.get(step.target, 0)]
            fields += [*step.offsets, 0, 0][:2]
            fields += [bool(step.operands) and step.operands[0] in listing.wide, step.line]
            fields += [rows[name] for name in step.operands]
            if not machine().append(self._code, step.name.encode(), _words(fields), len(step.operands)):
                unknown.add(f"{step.name} with {len(step.operands)} operands")
        if unknown:
            raise NotImplementedError(f"{self.name}: tests/ptx/machine lacks {', '.join(sorted(unknown))}")

    def bind(self, grid, arguments, warps, shared_bytes=0, dependent=False):
        """A function that launches the kernel. `arguments` holds a number or a Span for each name, in order."""
        if grid[0] >= 2**31 or max(grid[1:]) >= 2**16:
            raise KernelFault(f"{self.name}: the grid {grid} is over CUDA's limit")
        spans = dict(self._table_spans)
        parameters = [0] * len(self._types)  # Triton's last two are scratch pointers, which stay null
        for index, (name, value) in enumerate(arguments.items()):
            if isinstance(value, Span):
                parameters[index] = _address(len(spans), value)
                spans[name] = value
            elif self._types[index] == "f32":
                (parameters[index],) = struct.unpack("I", struct.pack("f", value))
            else:
                parameters[index] = int(value)
        names = list(spans)
        sizes = warps, shared_bytes, dependent, self._row_count, len(self._constants), len(spans)
        lists = chain(*self._constants.items()), parameters, chain(*spans.values())
        launch = _Launch(self._code, tuple(grid), *sizes, *map(_words, lists))

        def run():
            line = ctypes.c_int()
            with _ONE_AT_A_TIME:
                fault = machine().launch(ctypes.byref(launch), ctypes.byref(line))
            if fault:
                what = re.sub(r"#(\d+)", lambda number: f"`{names[int(number[1])]}`", fault.decode())
                raise KernelFault(
                    f"{self.name}: {what}, at {self._sources[line.value]} (PTX line {line.value})"
                )

        return run
