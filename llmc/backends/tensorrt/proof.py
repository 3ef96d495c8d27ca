"""An engine's proof of itself: a prefill and a decode step that must agree with llmc's own kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir
import torch

from llmc.backends.arena import sized
from llmc.backends.cuda.gpu import Gpu
from llmc.backends.cuda.program import Program, Step
from llmc.backends.tensorrt.steps import DECODE_ROWS
from llmc.format.batch import BATCH_INPUTS, empty_batch
from llmc.format.graph import caches
from llmc.format.manifest import Manifest
from llmc.ops import Collective, Op, op_of
from llmc.ops.device import TORCH_DTYPES

Tensors = dict[str, torch.Tensor]

# The root-mean-square error allowed, as a share of the values' own. A lost cache write or a misread weight gives 1.
_TOLERANCES = {"float32": 0.002, "float16": 0.05, "bfloat16": 0.2, "fp8": 0.4}


@dataclass(frozen=True)
class _OwnShare(Op):
    """In a collective's place, so that each rank proves itself alone and waits for none."""

    def launch(self, outputs: Sequence[torch.Tensor], scratch: torch.Tensor, x: torch.Tensor) -> None:
        columns = torch.arange(outputs[0].shape[1], device=x.device) % x.shape[1]
        torch.index_select(x, 1, columns, out=outputs[0])


def trial(graph: ir.Graph, weights: Tensors, manifest: Manifest, gpu: Gpu) -> list[Tensors]:
    """Each step's outputs, and what it left in the cache. Both are captured before either counts, as in serving."""
    for node in graph:
        if isinstance(op_of(node), Collective):
            node.meta["op"] = _OwnShare()
    batches = _batches(manifest)
    sizes = [_sizes(batch) for batch in batches]
    program = Program(graph, sizes[0])
    arena = gpu.allocate(program.arena_bytes, "Checking the TensorRT engines", "Build with --quantize, --tp or --pp")
    given = weights | _made_up_inputs(graph, sizes[0], gpu)
    replays = []
    for batch, size in zip(batches, sizes, strict=True):
        fed = {name: tensor.to(gpu.device) for name, tensor in batch.items()}
        rows = {str(x.name): given[str(x.name)][: size["tokens"]] for x in graph.inputs if _is_residual(x)}
        steps, outputs = program.bind(size, given | rows | fed, arena)
        replays.append((gpu.capture(partial(_run_all, steps)), outputs, fed))
    for memory in (arena, *(given[str(cache.name)] for cache in caches(graph))):
        memory.view(torch.uint8).zero_()

    results = []
    for replay, outputs, fed in replays:
        replay()
        result = {name: tensor.float() for name, tensor in outputs.items() if not name.startswith("updated_")}
        blocks, places = fed["slots"] // manifest.block_size, fed["slots"] % manifest.block_size
        result |= {str(cache.name): given[str(cache.name)].float()[blocks, :, :, places] for cache in caches(graph)}
        results.append({name: tensor.to("cpu", copy=True) for name, tensor in result.items()})
    return results


def disagreement(actual: list[Tensors], expected: list[Tensors], manifest: Manifest) -> str | None:
    """The first difference between two trials that rounding does not explain."""
    rounds = manifest.kv_dtype == "fp8" or (manifest.quantization == "fp8" and manifest.dtype != "float32")
    tolerance = _TOLERANCES["fp8" if rounds else manifest.dtype]
    for step, got, wanted in zip(("prefill", "decode"), actual, expected, strict=False):
        for name in sorted(wanted, key=lambda name: not name.startswith("cache.")):
            size = expected[0][name].double().square().mean().sqrt().clamp(min=1e-12)
            error = float((got[name] - wanted[name]).double().square().mean().sqrt() / size)
            if not error <= tolerance:
                lost = name.startswith("cache.") and not got[name].any()
                fault = "was not written" if lost else f"is off by {error:.1%}, where {tolerance:.1%} is allowed"
                return f"after a {step} step, {name} {fault}"
    return None


def _run_all(steps: Sequence[Step]) -> None:
    for step in steps:
        step()


def _batches(manifest: Manifest) -> list[Tensors]:
    """Sequences of one block each, enough of them to need the prefill profile. Then a token more for two."""
    length = min(manifest.block_size, manifest.max_seq_len) - 1

    def batch(count: int, start: int, stop: int) -> Tensors:
        sequence = np.repeat(np.arange(count), stop - start)
        positions, edges = np.tile(np.arange(start, stop), count), np.arange(count + 1) * (stop - start)
        table = np.zeros((count, -(-manifest.max_seq_len // manifest.block_size)))
        table[:, 0] = np.arange(count) + 1
        made = replace(
            empty_batch(),
            token_ids=np.random.default_rng(start).integers(manifest.vocab_size, size=len(positions)),
            positions=positions,
            slots=(sequence + 1) * manifest.block_size + positions,
            adapters=sequence % 2 - 1,
            query_starts=edges,
            context_lens=np.full(count, stop),
            block_table=table,
            logit_rows=edges[1:] - 1,
            hidden_rows=np.arange(len(positions)),
        )
        return {name: torch.from_numpy(getattr(made, name).astype(np.int32)) for name in BATCH_INPUTS}

    return [batch(DECODE_ROWS // length + 1, 0, length), batch(2, length, length + 1)]


def _sizes(batch: Tensors) -> dict[str, int]:
    sizes = {dim: n for name, dims in BATCH_INPUTS.items() for dim, n in zip(dims, batch[name].shape, strict=True)}
    return sizes | {"blocks": sizes["sequences"] + 1, "embed_count": 1}


def _is_residual(value: ir.Value) -> bool:
    """Whether it is what a later stage receives."""
    return value.name not in BATCH_INPUTS and sized(value, {}).shape[0] == "tokens"


def _made_up_inputs(graph: ir.Graph, sizes: Mapping[str, int], gpu: Gpu) -> Tensors:
    """An empty cache, and noise for an adapter in slot 0 and for the residual stream. Each follows from its shape."""
    tensors = {}
    for value in (value for value in graph.inputs if value.name not in BATCH_INPUTS):
        shape, dtype = sized(value, sizes)
        tensor = tensors[str(value.name)] = torch.zeros(shape, dtype=TORCH_DTYPES[dtype], device=gpu.device)
        generator = torch.Generator().manual_seed(0)
        if _is_residual(value):
            tensor.copy_(torch.randn(shape, generator=generator))
        elif str(value.name).startswith("adapter."):
            tensor[0].copy_(0.02 * torch.randn(shape[1:], generator=generator))
    return tensors
