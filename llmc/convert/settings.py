"""What a checkpoint and this machine decide, where the options leave it open."""

import ctypes
from dataclasses import replace

from llmc.base.errors import LlmcError
from llmc.format.options import BuildOptions
from llmc.graphs.config import Config


def gpu_is_visible() -> bool:
    """Asks the driver, since importing torch would take seconds."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def resolve(options: BuildOptions, config: Config) -> BuildOptions:
    """Replace each `auto`, and refuse what the target cannot do."""
    target, dtype = options.target, options.dtype
    if target == "auto":
        target = "cuda" if gpu_is_visible() else "cpu"
    if dtype == "auto":
        stored = config.get("dtype", config.get("torch_dtype"))
        dtype = (
            "float32" if target == "cpu" else "float16" if target == "ort-cuda" or stored == "float16" else "bfloat16"
        )
    if target == "cpu" and dtype != "float32":
        raise LlmcError(f"The cpu target computes in float32, not {dtype}. For smaller weights use --quantize int8.")
    if target == "ort-cuda" and dtype == "bfloat16":
        raise LlmcError("The ort-cuda target has no bfloat16. Use --dtype float16, or --target cuda.")
    if options.gpu_arch and target == "cpu":
        raise LlmcError("--gpu-arch is for GPU targets. Leave it out, or add --target cuda or tensorrt.")
    if options.kv_dtype == "fp8" and target in ("cuda", "tensorrt") and (options.capability or 89) < 89:
        raise LlmcError(f"--kv-dtype fp8 needs sm_89 or later, not {options.gpu_arch}.")
    return replace(options, target=target, dtype=dtype)


def block_size(target: str, max_seq_len: int) -> int:
    """Blocks of 64 prefill a tenth faster on a GPU. Short contexts gain nothing, and waste less with 16."""
    return 64 if target in ("cuda", "tensorrt") and max_seq_len > 1024 else 16
