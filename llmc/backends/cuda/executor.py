"""Runs steps on a GPU: one upload, one graph replay, one download, with the host a step ahead."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from llmc.backends.arena import sized
from llmc.backends.cuda.buckets import DEFAULT_SEQUENCES, DEFAULT_TOKENS, Shape, captured_shapes, choose, largest_shape
from llmc.backends.cuda.gpu import Gpu
from llmc.backends.cuda.model import Model, load_model
from llmc.backends.cuda.program import Program
from llmc.backends.cuda.sampler import Sampler
from llmc.backends.cuda.tuning import fastest
from llmc.backends.cuda.upload import Layout, Uploader
from llmc.backends.executor import Limits, wanted_taps
from llmc.backends.peers import ALONE, Peers
from llmc.backends.pools import room_for_cache, size_pools
from llmc.base.progress import progress
from llmc.format.batch import BATCH_INPUTS, CACHE_GROUPS, Batch, StepOutput, TokenMasks, empty_batch
from llmc.format.graph_files import GRAPH_FILE, load_graph
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions
from llmc.format.signature import GIVEN_ROWS, Signature
from llmc.lora.slots import SlotLayout
from llmc.ops.device import TORCH_DTYPES
from llmc.weights.recipes import Array

_DEPTH = 2
_MAX_SMALL_DECODE = 16
_INTERPRETER_CACHE_BYTES = 256 << 20


@dataclass(frozen=True)
class Plan:
    """A step of one shape, bound to its memory. Calling it queues the step."""

    layout: Layout
    run: Callable[[], None]
    tensors: dict[str, torch.Tensor]

    def __call__(self) -> None:
        self.run()


class CudaExecutor:
    failure = None

    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        options: LoadOptions,
        load: Callable[[Path, Manifest, LoadOptions, Gpu], Model] = load_model,
        peers: Peers = ALONE,
    ) -> None:
        self._folder, self._manifest = manifest.rank_folder(folder, peers.rank), manifest
        self._gpu = gpu = Gpu(folder, manifest, options, peers)
        with gpu.active():
            model = load(self._folder, manifest, options, gpu)
            signature, stored = Signature.of(model.graph), load_graph(self._folder)
            self._taps = wanted_taps(signature, options)
            self._received = next(iter(signature.received.values()), None)
            self._sent = signature.computed_taps[-1] if peers.sends else None
            self._tables = [names.table for names in CACHE_GROUPS if names.table in signature.batch]
            self._slots = SlotLayout(stored) if manifest.adapter_slots else None
            self._allocate(model, Signature.of(stored), options)
            shapes = captured_shapes(self.limits.tokens, self.limits.sequences, "generate" in manifest.heads)
            self._shapes = shapes
            self._plans: dict[Shape, Plan] = {}
            if gpu.real:
                self._warm_up()

    def _allocate(self, model: Model, stored: Signature, options: LoadOptions) -> None:
        """Everything but the cache first, so that the cache can take what is left."""
        gpu, manifest = self._gpu, self._manifest
        step_tokens = options.max_batch_tokens or (DEFAULT_TOKENS if gpu.real else 512)
        sequences = options.max_batch_size or (DEFAULT_SEQUENCES if gpu.real else 8)
        self._largest = largest_shape(manifest, step_tokens, sequences)
        tokens = self._largest.tokens
        self._table_width = -(-manifest.max_seq_len // manifest.block_size)
        capacity = {**self._largest._asdict(), "embed_count": tokens}
        self._program = Program(model.graph, capacity)
        self._small_decode = model.small_decode and Program(
            model.small_decode, dict.fromkeys(capacity, _MAX_SMALL_DECODE)
        )
        arena_bytes = max(program.arena_bytes for program in (self._program, self._small_decode) if program)
        advice = "Lower max_batch_tokens or max_batch_size" if manifest.causal else "Build with a lower --max-seq-len"
        self._arena = gpu.allocate(arena_bytes, f"A step of {tokens} tokens", advice)
        self._uploader = Uploader(gpu, Layout(self._largest, self._table_width, self._tables), _DEPTH)
        self._sampler = Sampler(gpu, sequences, manifest.vocab_size)

        free = gpu.free_bytes()
        if options.kv_cache_tokens is None:
            free = room_for_cache(free, sequences, manifest) if gpu.real else min(free, _INTERPRETER_CACHE_BYTES)
        groups = size_pools(
            stored, manifest, options, tokens=step_tokens, sequences=sequences, free_bytes=free, peers=gpu.peers
        )
        self.limits = Limits(groups, step_tokens, sequences, sequences, _DEPTH, feeds_back=True)
        self._resident = dict(model.weights)
        for value in model.graph.inputs:
            if value.name not in BATCH_INPUTS:
                shape, dtype = sized(value, capacity | self.limits.pool_sizes)
                memory = gpu.allocate(int(math.prod(shape) * dtype.itemsize), str(value.name), "Lower memory_fraction")
                self._resident[str(value.name)] = memory.view(TORCH_DTYPES[dtype]).view(shape)

    def _warm_up(self) -> None:
        """Compile every kernel and capture every shape now, so that no request waits for either."""
        with progress("Capturing CUDA graphs", len(self._shapes)) as advance:
            for shape in self._shapes:
                self._captured(shape)
                advance(1)
        for shape in (self._largest._replace(sequences=1), Shape(self._largest.tokens, 1, 1, 1)):
            plan = self._bind(self._program, shape, capture=False)
            self._uploader.upload(plan.layout, empty_batch())
            plan()
        if "logits" in plan.tensors:  # penalties are applied to a float32 copy
            self._sampler.launch(plan.tensors["logits"][:1].float(), plan.tensors["sampling"])
        self._gpu.mark()()

    def _captured(self, shape: Shape) -> Plan:
        if shape not in self._plans:
            general = partial(self._bind, self._program, shape, capture=True)
            if not (self._small_decode and shape.decodes and shape.tokens <= _MAX_SMALL_DECODE):
                self._plans[shape] = general()
            elif shape.tokens == 1 or not self._gpu.real:
                self._plans[shape] = self._bind(self._small_decode, shape, capture=True)
            else:
                graphs = [file for name, file in self._manifest.files.items() if name.endswith(GRAPH_FILE)]
                key = [*graphs, torch.cuda.get_device_name(), torch.__version__, shape]
                fused = partial(self._bind, self._small_decode, shape, capture=True)
                self._plans[shape] = fastest(self._gpu, key, [general, fused])
        return self._plans[shape]

    def _bind(self, program: Program, shape: Shape, capture: bool) -> Plan:
        layout = Layout(shape, self._table_width, self._tables)
        inputs = self._uploader.views(layout)
        for name in ("features", self._received and self._received.name):
            if name and name in self._resident:
                inputs[name] = self._resident[name][: shape.tokens]
        steps, outputs = program.bind(shape._asdict(), self._resident | inputs, self._arena)
        if "logits" in outputs:
            steps.insert(0, partial(self._sampler.feed_back, inputs["token_ids"], inputs["feedback"]))
            if shape.logit_count:
                steps.append(partial(self._sampler.launch, outputs["logits"], inputs["sampling"]))

        def run() -> None:
            for step in steps:
                step()

        if capture and self._gpu.real:
            self._uploader.upload(layout, empty_batch())
        return Plan(layout, self._gpu.capture(run) if capture else run, inputs | outputs)

    def forward(self, batch: Batch) -> None:
        with self._gpu.active():
            shape = choose(self._shapes, batch)
            plan = self._captured(shape) if shape else self._bind(self._program, Shape.of(batch), capture=False)
            self._uploader.upload(plan.layout, batch)
            if self._received:
                self._gpu.peers.receive(plan.tensors[str(self._received.name)])
            for name in GIVEN_ROWS:
                if name in self._resident and (rows := getattr(batch, name)) is not None:
                    self._resident[name][: len(rows)].copy_(torch.from_numpy(rows), non_blocking=True)
            plan()
            if self._sent:
                self._gpu.peers.send(plan.tensors[self._sent])
                batch = replace(empty_batch(), token_ids=batch.token_ids)  # the heads are in the last stage
            self._started = plan.tensors, batch

    def sample(self, masks: TokenMasks | None) -> Callable[[], StepOutput]:
        with self._gpu.active():
            return self._collect(*self._started, masks)

    def _collect(
        self, tensors: dict[str, torch.Tensor], batch: Batch, masks: TokenMasks | None
    ) -> Callable[[], StepOutput]:
        """Queue the downloads. The next step may overwrite the arena as soon as they have run."""
        gpu, wanted = self._gpu, {}
        if batch.keep_logits:
            wanted["logits"] = tensors["logits"][: len(batch.logit_rows)]
        if rows := len(batch.hidden_rows):
            wanted["hidden"] = tensors["hidden"][:rows]
            edges = torch.from_numpy(np.append(batch.hidden_starts, rows)).to(gpu.device, non_blocking=True)
            if len(batch.hidden_starts) < rows:
                wanted["hidden"] = torch.segment_reduce(wanted["hidden"].float(), "sum", offsets=edges, unsafe=True)
            if "scores" in tensors:
                wanted["scores"] = tensors["scores"][edges[:-1]]
        if self._taps:
            wanted["taps"] = torch.stack([tensors[name][: len(batch.token_ids)] for name in self._taps])
        copies = {name: gpu.download(tensor.float()) for name, tensor in wanted.items()}
        sampled = len(batch.sampling)
        fill = self._sampler.finish(tensors["logits"][:sampled], tensors["sampling"], batch, masks) if sampled else None
        wait = gpu.mark()

        def result() -> StepOutput:
            wait()
            output = StepOutput(**{name: copy.numpy() for name, copy in copies.items()})
            if fill:
                fill(output)
            return output

        return result

    def load_adapter(self, slot: int, prepared: Mapping[str, Array]) -> None:
        assert self._slots
        with self._gpu.active():
            for name, contents in self._slots.arrange(prepared):
                self._resident[name][slot].copy_(torch.from_numpy(contents))

    def close(self) -> None:
        gpu = self._gpu
        gpu.mark()()
        vars(self).clear()
        gpu.close()
