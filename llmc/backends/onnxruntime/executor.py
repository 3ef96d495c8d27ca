"""Runs steps on ONNX Runtime."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from llmc.backends.adapters import slot_contents
from llmc.backends.executor import Limits, out_of_memory, pool_blocks
from llmc.backends.onnxruntime.grouping import Costs, divide
from llmc.backends.onnxruntime.sampling import sample
from llmc.backends.onnxruntime.session import Session
from llmc.core.batch import Batch, StepOutput, step_sizes
from llmc.core.errors import LlmcError
from llmc.core.graph import cache_bytes_per_token, expose_taps, tap_names
from llmc.core.graph_files import load_graph, weight_bytes
from llmc.core.manifest import Manifest
from llmc.core.memory import free_host_bytes
from llmc.core.options import LoadOptions
from llmc.core.weights import Array
from llmc.ops import Spec

# ONNX Runtime cannot say how much of a GPU is free, so there the pool's default is fixed.
_GPU_CACHE_BYTES = 4 << 30


class OrtExecutor:
    def __init__(self, folder: Path, manifest: Manifest, options: LoadOptions) -> None:
        on_gpu = manifest.target == "ort-cuda"
        if options.device is not None and (options.device != "cpu") != on_gpu:
            raise LlmcError(f"An engine for {manifest.target} cannot run on device {options.device}.")
        graph = load_graph(folder)
        if not on_gpu and weight_bytes(graph) > (free := free_host_bytes()):
            raise out_of_memory("The model", weight_bytes(graph), free, "Build with --quantize int8 or int4")
        if options.taps:
            expose_taps(graph)
        self._folder, self._costs = folder, Costs.of(graph)
        self._taps = tap_names(graph) if options.taps else []
        self._rows = {str(value.name): Spec.of(value).shape[0] for value in graph.outputs}
        self._no_embeds = np.zeros((1, manifest.hidden_size), np.float32)
        token_bytes = cache_bytes_per_token(graph)
        self._session = Session(graph, folder, on_gpu, options)

        # The host is shared with everything else, so an engine sizes itself from half of what is free.
        free = free_host_bytes()
        if options.kv_cache_tokens is None:
            free = _GPU_CACHE_BYTES if on_gpu else free // 2
        sequences = options.max_batch_size or 256
        blocks = pool_blocks(manifest, options, sequences, token_bytes, free)
        self._session.allocate_cache(blocks)
        self.limits = Limits(blocks, options.max_batch_tokens or 512, sequences)

    def submit(self, batch: Batch) -> Callable[[], StepOutput]:
        outputs = self._run(batch)
        sampled = len(batch.sampling)
        step = sample(outputs["logits"][:sampled], batch.sampling, batch.edits) if sampled else StepOutput()
        if batch.keep_logits:
            step.logits = outputs["logits"]
        if len(batch.hidden_rows):
            step.hidden = np.add.reduceat(outputs["hidden"], batch.hidden_starts)
            step.scores = outputs["scores"][batch.hidden_starts] if "scores" in outputs else None
        if self._taps:
            step.taps = np.stack([outputs[name] for name in self._taps])
        return lambda: step

    def _run(self, batch: Batch) -> dict[str, Array]:
        embeds = self._no_embeds if batch.embeds is None else batch.embeds
        sizes, whole = step_sizes(vars(batch)), {}
        for run in divide(batch, self._costs):
            outputs = self._session.run({**run.feeds, "embeds": embeds}, step_sizes(run.feeds))
            if run.places is None:
                return {name: array.astype(np.float32, copy=False) for name, array in outputs.items()}
            for name, array in outputs.items():
                if name not in whole:
                    whole[name] = np.empty((sizes[self._rows[name]], array.shape[1]), np.float32)
                whole[name][run.places[self._rows[name]]] = array
        return whole

    def load_adapter(self, slot: int, folder: Path) -> None:
        for name, contents in slot_contents(load_graph(self._folder), folder):
            self._session.write_slot(name, slot, contents)

    def close(self) -> None:
        del self._session
