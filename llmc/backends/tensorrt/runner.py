"""Runs one TensorRT engine on the executor's tensors, stream and scratch memory."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from llmc.backends.tensorrt.library import Library
from llmc.backends.tensorrt.steps import profile_for
from llmc.base.disk_cache import recall, remember
from llmc.plugins_trt.pointers import on_stream, tensor_at

Tensors = Mapping[str, torch.Tensor]


class EngineRunner:
    """A CUDA graph holds on to the state of the context it captured, and a change of shape rewrites that state.

    So a context that was captured keeps its shapes for good, and steps of any other size share one per profile.
    """

    def __init__(self, library: Library, path: Path) -> None:
        self._library, self._name, data = library, path.name, path.read_bytes()
        runtime = library.trt.Runtime(library.logger)
        self._engine = library.check(runtime.deserialize_cuda_engine(data), f"load {path}")
        self.scratch_bytes: int = self._engine.device_memory_size_v2
        self._captured: dict[object, Any] = {}  # by input shapes
        self._shared: dict[int, Any] = {}  # by profile
        self._held: dict[Any, object] = {}  # for each context, the shapes and scratch memory that it was last given
        self._listener = _listener(library.trt)
        if library.rtx:  # it compiles its kernels when a context is made, unless this cache has them
            self._kernels_file = f"kernels-{hashlib.sha256(data).hexdigest()[:32]}"
            configs = [self._engine.create_runtime_config() for _ in range(2)]
            self._kernels, self._configs = configs[0].create_runtime_cache(), configs
            if stored := recall("tensorrt", self._kernels_file):
                self._kernels.deserialize(stored)

    def run(self, inputs: Tensors, outputs: Tensors, taps: Tensors, scratch: torch.Tensor) -> None:
        check, stream = self._library.check, torch.cuda.current_stream().cuda_stream
        shapes = tuple(tuple(tensor.shape) for tensor in inputs.values())
        context = self._context(shapes, profile_for(inputs), stream)
        if self._held.get(context) != (shapes, scratch.data_ptr()):
            for name, shape in zip(inputs, shapes, strict=True):
                if -1 in tuple(self._engine.get_tensor_shape(name)):
                    check(context.set_input_shape(name, shape), f"give {name} the shape {shape}")
            context.set_device_memory(scratch.data_ptr(), len(scratch))
            self._held[context] = shapes, scratch.data_ptr()
        for name, tensor in (*inputs.items(), *outputs.items()):
            check(context.set_tensor_address(name, tensor.data_ptr()), f"bind {name}")
        self._listener.targets = taps
        if taps:
            context.set_debug_listener(self._listener)
            context.set_all_tensors_debug_state(True)
        check(context.execute_async_v3(stream), f"run {self._name}")

    def _context(self, shapes: object, profile: int, stream: int) -> Any:
        """The executor runs a step once before it captures it, so no context is made under capture."""
        if shapes not in self._captured and torch.cuda.is_current_stream_capturing():
            self._captured[shapes] = self._shared.pop(profile)
        if shapes in self._captured:
            return self._captured[shapes]
        if profile not in self._shared:
            context = self._library.check(self._new_context(profile), f"start {self._name}")
            self._library.check(context.set_optimization_profile_async(profile, stream), "select a profile")
            self._shared[profile] = context
        return self._shared[profile]

    def _new_context(self, profile: int) -> Any:
        trt = self._library.trt
        no_memory = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self._library.rtx:
            return self._engine.create_execution_context(no_memory)
        # Decode is captured, so its kernels are specialised at once. A prefill may have any length, and must not wait.
        strategies, config = trt.DynamicShapesKernelSpecializationStrategy, self._configs[profile]
        config.dynamic_shapes_kernel_specialization_strategy = strategies.NONE if profile else strategies.EAGER
        config.set_execution_context_allocation_strategy(no_memory)
        config.set_runtime_cache(self._kernels)
        context = self._engine.create_execution_context(config)
        remember("tensorrt", self._kernels_file, self._kernels.serialize() or b"")
        return context


def _listener(trt: Any) -> Any:
    class Listener(trt.IDebugListener):
        targets: Tensors

        def process_debug_tensor(self, at: int, where: Any, dtype: Any, shape: Any, name: str, stream: int) -> None:
            target = self.targets[name]
            with on_stream(stream):
                target.copy_(tensor_at(at, target.dtype, target.shape))

    return Listener()
