"""TensorRT or TensorRT-RTX: which one builds an engine, and whether this machine can load it."""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from llmc.base.checks import check_choice
from llmc.base.errors import LlmcError
from llmc.format.manifest import Manifest

# By the name of llmc's extra, in order of preference: the module, and the oldest version that will do.
# Before 10.11 a tensor holds under 2**31 elements, which one layer's cache can exceed.
LIBRARIES = {"tensorrt": ("tensorrt", (10, 11)), "tensorrt-rtx": ("tensorrt_rtx", (1, 7))}
_INSTALL = "pip install '.[{}]' in llmc's checkout"


@dataclass(frozen=True)
class Library:
    name: str
    trt: Any
    logger: Any

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def version(self) -> str:
        return str(self.trt.__version__)

    @property
    def rtx(self) -> bool:
        return self.name == "tensorrt-rtx"

    def check(self, result: Any, doing: str) -> Any:
        """TensorRT fails by returning False or None, and logs why."""
        if result is None or result is False:
            logged = " ".join(self.logger.errors) or "It logged no reason."
            self.logger.errors.clear()
            raise LlmcError(f"{self} could not {doing}: {logged}")
        return result


@cache
def installed(name: str) -> Library | None:
    try:
        trt: Any = import_module(LIBRARIES[name][0])
    except (ImportError, OSError):
        return None

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=4)

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
                self.errors.append(message)

    return Library(name, trt, Logger())


def visible_gpu() -> int | None:
    """The compute capability of the current GPU, as in 90."""
    with suppress(ImportError):
        import torch

        if torch.cuda.is_available():
            major, minor = torch.cuda.get_device_capability()
            return int(10 * major + minor)
    return None


def gpu_names(capabilities: list[int]) -> str:
    return ", ".join(f"sm_{capability}" for capability in capabilities)


def choose_library(gpu_arch: str | None) -> tuple[Library, list[int]]:
    """The first library that can build for `gpu_arch` here, and the compute capabilities it will build for."""
    wanted = int(gpu_arch.removeprefix("sm_")) if gpu_arch else None
    only = os.environ.get("LLMC_TENSORRT") or None
    check_choice("LLMC_TENSORRT", only, (None, *LIBRARIES))
    reasons = []
    for name in [only] if only else LIBRARIES:
        library, oldest = installed(name), LIBRARIES[name][1]
        if library is None:
            reasons.append(
                f"{name} is not installed; that is llmc's `{name}` extra: {_INSTALL.format(name)}."
            )
        elif tuple(map(int, library.version.split(".")[:2])) < oldest:
            reasons.append(f"{library} is older than {oldest[0]}.{oldest[1]}: {_INSTALL.format(name)}.")
        elif library.rtx:
            known = library.trt.ComputeCapability.__members__
            able = sorted(
                int(known[key]) for key in known if key.startswith("SM") and int(known[key]) >= 80
            )
            if wanted is None or wanted in able:
                return library, [wanted] if wanted else able
            reasons.append(f"{library} builds for {gpu_names(able)}, not {gpu_arch}.")
        else:
            here = visible_gpu()
            if here and wanted in (None, here):
                return library, [here]
            reasons.append(
                f"{library} builds only for the GPU it runs on, which is {f'sm_{here}' if here else 'none'}."
            )
    raise LlmcError(
        f"No TensorRT can build this engine here. {' '.join(reasons)} --target cuda needs no TensorRT."
    )


def matching_library(folder: Path, manifest: Manifest, capability: int | None) -> Library:
    """The library that built the engine in `folder`. `capability` is the GPU's, or None under the interpreter."""
    name, version, gpus = (manifest.backend[key] for key in ("library", "version", "gpus"))
    library = installed(name)
    rebuild = manifest.rebuild_command(folder, gpu_arch=f"sm_{capability}")
    for_cpu = manifest.rebuild_command(folder, target="cpu", dtype=None, gpu_arch=None)
    if library is None or library.version != version:
        others = [str(other) for other in ([library] if library else map(installed, LIBRARIES)) if other]
        if capability is None:
            rebuild = for_cpu
        elif not others:
            rebuild = manifest.rebuild_command(folder, target="cuda", gpu_arch=None)
        raise LlmcError(
            f"This engine was built with {name} {version}, and this machine has "
            f"{' and '.join(others) or 'no TensorRT'}. Install llmc's `{name}` extra at that version "
            f"(pip install {name}=={version}), or run: {rebuild}"
        )
    if capability is None:
        raise LlmcError(
            f"This engine is for a GPU ({gpus}), and TensorRT cannot run under Triton's interpreter. Unset "
            f"TRITON_INTERPRET, or run: {for_cpu}"
        )
    if f"sm_{capability}" not in gpus.split(", "):
        raise LlmcError(
            f"This engine was built with {library} for {gpus}, and this GPU is sm_{capability}. Run: {rebuild}"
        )
    return library
