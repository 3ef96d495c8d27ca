"""What a checkpoint and this machine decide, where the options leave it open."""

import ctypes
from dataclasses import replace

from llmc.backends.targets import CPU, CUDA, find_target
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
    automatic = CUDA if options.target == "auto" and gpu_is_visible() else CPU
    target = automatic if options.target == "auto" else find_target(options.target)
    dtype = options.dtype
    if dtype == "auto":
        dtype = target.default_dtype(config.get("dtype", config.get("torch_dtype")))
    if dtype not in target.dtypes:
        way_out = (
            f"Use --target {CUDA.name} for it."
            if target.on_gpu
            else "For smaller weights use --quantize int8."
        )
        raise LlmcError(
            f"The {target.name} target computes in {' or '.join(target.dtypes)}, not {dtype}. {way_out}"
        )
    if options.gpu_arch and not target.on_gpu:
        raise LlmcError("--gpu-arch is for GPU targets. Leave it out, or add --target cuda or tensorrt.")
    if options.kv_dtype == "fp8" and target.triton_kernels and (options.capability or 89) < 89:
        raise LlmcError(f"--kv-dtype fp8 needs sm_89 or later, not {options.gpu_arch}.")
    return replace(options, target=target.name, dtype=dtype)
