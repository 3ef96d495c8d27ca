"""An engine's proof of itself: a prefill and a decode step that must agree with llmc's own kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_ir as ir
import torch

from llmc.backends.arena import sized
from llmc.backends.cuda.calls import PlacedGraph, call_all
from llmc.backends.cuda.gpu import Gpu
from llmc.backends.tensorrt.steps import DECODE_ROWS
from llmc.format.batch import BATCH_INPUTS, CACHE_GROUPS, empty_batch
from llmc.format.manifest import Manifest
from llmc.format.signature import Signature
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
    """What each step left in the cache, then its outputs. Both are captured first, as in serving."""
    for node in graph:
        if isinstance(op_of(node), Collective):
            node.meta["op"] = _OwnShare()
    batches = _batches(manifest)
    sizes = [_sizes(batch) for batch in batches]
    signature, placed = Signature.of(graph), PlacedGraph(graph, sizes[0])
    advice = "Build with --quantize, --tp or --pp"
    arena = gpu.allocate(placed.arena_bytes, "Checking the TensorRT engines", advice)
    given = weights | _made_up_inputs(signature, sizes[0], gpu)
    replays = []
    for batch, size in zip(batches, sizes, strict=True):
        fed = {name: tensor.to(gpu.device) for name, tensor in batch.items()}
        for name, value in (signature.received | signature.given_rows).items():
            fed[name] = given[name][: sized(value, size).shape[0]]
        calls, outputs = placed.bind(size, given | fed, arena)
        replays.append((gpu.capture(partial(call_all, calls)), outputs, fed))
    for memory in (arena, *(given[name] for name in signature.caches)):
        memory.view(torch.uint8).zero_()

    results = []
    for replay, outputs, fed in replays:
        replay()
        blocks, places = fed["slots"] // manifest.block_size, fed["slots"] % manifest.block_size
        written = {name: given[name].float()[blocks, :, :, places] for name in signature.caches}
        computed = {name: outputs[name].float() for name in signature.results}
        results.append({name: tensor.to("cpu", copy=True) for name, tensor in (written | computed).items()})
    return results


def disagreement(actual: list[Tensors], expected: list[Tensors], manifest: Manifest) -> str | None:
    """The first difference between two trials that rounding does not explain."""
    rounds = manifest.kv_dtype == "fp8" or (manifest.quantization == "fp8" and manifest.dtype != "float32")
    tolerance = _TOLERANCES["fp8" if rounds else manifest.dtype]
    for step, got, wanted in zip(("prefill", "decode"), actual, expected, strict=False):
        for name in wanted:
            size = expected[0][name].double().square().mean().sqrt().clamp(min=1e-12)
            error = float((got[name] - wanted[name]).double().square().mean().sqrt() / size)
            if not error <= tolerance:
                if not got[name].any():
                    return f"after a {step} step, {name} was not written"
                return (
                    f"after a {step} step, {name} is off by {error:.1%}, where {tolerance:.1%} is allowed"
                )
    return None


def _batches(manifest: Manifest) -> list[Tensors]:
    """Sequences of one block each, enough of them to need the prefill profile. Then a token more for two."""
    length = min(manifest.block_size, manifest.max_seq_len) - 1

    def batch(count: int, start: int, stop: int) -> Tensors:
        sequence = np.repeat(np.arange(count), stop - start)
        positions, edges = np.tile(np.arange(start, stop), count), np.arange(count + 1) * (stop - start)
        table = np.zeros((count, -(-manifest.max_seq_len // manifest.block_size)))
        table[:, 0] = np.arange(count) + 1
        slots = (sequence + 1) * manifest.block_size + positions
        made = replace(
            empty_batch(),
            token_ids=np.random.default_rng(start).integers(manifest.vocab_size, size=len(positions)),
            positions=positions,
            token_types=np.zeros(len(positions)),
            slots=slots,
            window_slots=slots,
            adapters=sequence % 2 - 1,
            query_starts=edges,
            context_lens=np.full(count, stop),
            block_table=table,
            window_block_table=table,
            logit_rows=edges[1:] - 1,
            hidden_rows=np.arange(len(positions)),
        )
        return {name: torch.from_numpy(getattr(made, name).astype(np.int32)) for name in BATCH_INPUTS}

    return [batch(DECODE_ROWS // length + 1, 0, length), batch(2, length, length + 1)]


def _sizes(batch: Tensors) -> dict[str, int]:
    sizes = {"embed_count": 1}
    for name, dimensions in BATCH_INPUTS.items():
        sizes.update(zip(dimensions, batch[name].shape, strict=True))
    return sizes | {group.blocks: sizes["sequences"] + 1 for group in CACHE_GROUPS}


def _made_up_inputs(signature: Signature, sizes: Mapping[str, int], gpu: Gpu) -> Tensors:
    """An empty cache, and noise for an adapter in slot 0 and for any rows of floats."""

    def zeros(value: ir.Value) -> torch.Tensor:
        shape, dtype = sized(value, sizes)
        return torch.zeros(shape, dtype=TORCH_DTYPES[dtype], device=gpu.device)

    def noise(shape: Sequence[int]) -> torch.Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    tensors = {name: zeros(cache.value) for name, cache in signature.caches.items()}
    for name, value in (signature.received | signature.given_rows).items():
        tensors[name] = rows = zeros(value)
        rows.copy_(noise(rows.shape))
    for name, value in signature.adapters.items():
        tensors[name] = slots = zeros(value)
        slots[0].copy_(0.02 * noise(slots.shape[1:]))
    return tensors
