"""Runs steps on ONNX Runtime."""

from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path

import numpy as np

from llmc.backends.executor import Limits, out_of_memory, pool_blocks
from llmc.backends.onnxruntime.grouping import Costs, divide
from llmc.backends.onnxruntime.program import Program
from llmc.backends.onnxruntime.sampling import sample
from llmc.backends.peers import ALONE, Peers
from llmc.base.errors import LlmcError
from llmc.base.memory import free_host_bytes
from llmc.format.batch import Batch, StepOutput, empty_batch, step_sizes
from llmc.format.graph import cache_bytes_per_token, computed_taps, expose_taps, received_tap
from llmc.format.graph_files import load_graph, weight_bytes
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions
from llmc.lora.slots import slot_contents
from llmc.ops import Spec
from llmc.weights.recipes import Array

# ONNX Runtime cannot say how much of a GPU is free, so there the pool's default is fixed.
_GPU_CACHE_BYTES = 4 << 30


class OrtExecutor:
    def __init__(self, folder: Path, manifest: Manifest, options: LoadOptions, peers: Peers = ALONE) -> None:
        on_gpu = manifest.target == "ort-cuda"
        if options.device is not None and (options.device != "cpu") != on_gpu:
            raise LlmcError(f"An engine for {manifest.target} cannot run on device {options.device}.")
        folder = manifest.rank_folder(folder, peers.rank)
        graph = load_graph(folder)
        if not on_gpu and weight_bytes(graph) > (free := free_host_bytes() // peers.sharing):
            raise out_of_memory("The model", weight_bytes(graph), free, "Build with --quantize int8 or int4")
        if options.taps:
            expose_taps(graph)
        self._folder, self._peers = folder, peers
        self._costs = Costs(*max(peers.gather(astuple(Costs.of(graph)))))  # ranks must divide a batch alike
        self._taps = computed_taps(graph) if options.taps else []
        self._received = received_tap(graph)
        self._sent = computed_taps(graph)[-1] if peers.sends else None
        self._rows = {str(value.name): Spec.of(value).shape[0] for value in graph.outputs}
        self._no_embeds = np.zeros((1, manifest.hidden_size), np.float32)
        token_bytes = cache_bytes_per_token(graph)
        self._program = Program(graph, folder, on_gpu, options, peers)

        # The host is shared with everything else, so an engine sizes itself from half of what is free.
        free = free_host_bytes()
        if options.kv_cache_tokens is None:
            free = _GPU_CACHE_BYTES if on_gpu else free // 2
        sequences = options.max_batch_size or 256
        blocks = pool_blocks(manifest, options, sequences, token_bytes, free, peers)
        for session in self._program.sessions:
            session.allocate_cache(blocks)
        self.limits = Limits(blocks, options.max_batch_tokens or 512, sequences)

    def submit(self, batch: Batch) -> Callable[[], StepOutput]:
        outputs = self._run(batch)
        if self._sent:
            self._peers.send(outputs[self._sent])
            batch = empty_batch()  # the heads are in the last stage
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
        streams = {}
        if self._received:
            stream = streams[str(self._received.name)] = np.empty((sizes["tokens"], embeds.shape[1]), np.float32)
            self._peers.receive(stream)
        for run in divide(batch, self._costs):
            own = {name: stream[run.places["tokens"]] for name, stream in streams.items()} if run.places else streams
            outputs = self._program.run({**run.feeds, **own, "embeds": embeds}, step_sizes(run.feeds))
            if run.places is None:
                return {name: array.astype(np.float32, copy=False) for name, array in outputs.items()}
            for name, array in outputs.items():
                if name not in whole:
                    whole[name] = np.empty((sizes[self._rows[name]], array.shape[1]), np.float32)
                whole[name][run.places[self._rows[name]]] = array
        return whole

    def load_adapter(self, slot: int, folder: Path) -> None:
        for name, contents in slot_contents(load_graph(self._folder), folder):
            for session in self._program.sessions:
                session.write_slot(name, slot, contents)

    def close(self) -> None:
        del self._program
