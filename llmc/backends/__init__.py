"""Backends compile and run an engine's graphs. They see tensors, never requests."""

from pathlib import Path
from typing import Any

from llmc.backends.executor import Executor
from llmc.backends.peers import ALONE, Peers
from llmc.base.extras import require
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions


def compile_graphs(folder: Path, manifest: Manifest) -> dict[str, Any]:
    """Add to a new engine what its target compiles ahead of time. Returns the manifest's `backend` entry."""
    if manifest.target != "tensorrt":
        return {}
    from llmc.backends.tensorrt import compile_engines

    return compile_engines(folder, manifest)


def open_executor(folder: Path, manifest: Manifest, options: LoadOptions) -> Executor:
    if manifest.ranks == 1:
        return open_rank(folder, manifest, options, ALONE)
    require("torch", "torch", "An engine of several ranks")
    from llmc.backends.parallel.executor import open_ranks

    return open_ranks(folder, manifest, options)


def open_rank(folder: Path, manifest: Manifest, options: LoadOptions, peers: Peers) -> Executor:
    """The executor of one rank, in this process."""
    if manifest.target in ("cpu", "ort-cuda"):
        require("onnxruntime", manifest.target, f"An engine for {manifest.target}")
        from llmc.backends.onnxruntime.executor import OrtExecutor

        return OrtExecutor(folder, manifest, options, peers)
    for module in ("torch", "triton"):
        require(module, "cuda", f"An engine for {manifest.target}")
    from llmc.backends.cuda.executor import CudaExecutor

    if manifest.target == "tensorrt":
        from llmc.backends.tensorrt import load_model

        return CudaExecutor(folder, manifest, options, load_model, peers)
    return CudaExecutor(folder, manifest, options, peers=peers)
