"""A GPU's limits, and llmc's attention kernels against PyTorch's unpaged ones."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.report import Report
from benchmarks.timing import interleaved
from llmc.ops import PagedAttention

HEADS, KV_HEADS, DIM, BLOCK = 32, 8, 128, 64
_BACKENDS = {"PyTorch flash attention": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


def device_seconds(work: Callable[[], object]) -> float:
    """On a GPU, of 20 calls in one CUDA graph, so that launching costs nothing."""
    if not torch.cuda.is_available():
        return interleaved({"": work}, 1)[""]
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(20):
            work()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    return interleaved({"": replay}, 5)[""] / 20


def product_rate(size: int, device: str, dtype: torch.dtype) -> float:
    left, right, out = torch.randn(3, size, size, device=device, dtype=dtype)
    return 2 * size**3 / device_seconds(lambda: torch.mm(left, right.T, out=out))


def _attention(
    sequences: int, context: int, new: int, device: str, dtype: torch.dtype
) -> tuple[Callable[[], None], Callable[[], torch.Tensor]]:
    """The last `new` tokens of each sequence attend, by llmc and by PyTorch. Their results are compared first."""
    noise, integers = partial(torch.randn, device=device, dtype=dtype), partial(torch.arange, device=device)
    q, kv = noise(sequences, new, HEADS, DIM), noise(2, sequences, KV_HEADS, context, DIM)
    table = 1 + torch.randperm(sequences * context // BLOCK, device=device).view(sequences, -1)
    cache = noise(1 + table.numel(), 2, KV_HEADS, BLOCK, DIM)
    cache[table] = kv.view(2, sequences, KV_HEADS, -1, BLOCK, DIM).permute(1, 3, 0, 2, 4, 5)
    k, v = kv[:, :, :, -new:].transpose(2, 3).reshape(2, sequences * new, -1).contiguous()
    positions = integers(context - new, context)
    slots = (table[:, positions // BLOCK] * BLOCK + positions % BLOCK).flatten()
    no_turn = (integers(DIM) < DIM // 2).float().repeat(len(k), 1)
    batch = [
        x.int() for x in (integers(sequences + 1) * new, integers(sequences) * 0 + context, table, slots)
    ]
    flat_q = q.view(len(k), -1)
    out, scratch = (
        torch.empty_like(flat_q),
        torch.empty(max(q.nbytes, 8 << 20), dtype=torch.uint8, device=device),
    )
    op = PagedAttention(HEADS, KV_HEADS, DIM, DIM**-0.5)
    ours = partial(op.launch, [out, cache], scratch, flat_q, k, v, no_turn, cache, *batch)
    theirs = partial(
        scaled_dot_product_attention, q.transpose(1, 2), *kv, is_causal=new > 1, enable_gqa=True
    )
    ours()
    torch.testing.assert_close(out.view_as(q), theirs().transpose(1, 2), atol=2e-2, rtol=2e-2)
    return ours, theirs


def measure_attention(
    report: Report, bandwidth: float, batch: int, context: int, device: str, dtype: torch.dtype
) -> None:
    cases = {
        f"Paged decode attention, batch {batch}, {context:,} tokens": (
            (batch, context, 1),
            100 * batch * context * 2 * KV_HEADS * DIM * dtype.itemsize / bandwidth,
            "% of bandwidth",
            "goal 95",
        ),
        f"Paged causal prefill attention, {context:,} tokens": (
            (1, context, context),
            2 * context**2 * HEADS * DIM / 1e12,
            "TFLOP/s",
            "goal 450; includes rope and the cache write",
        ),
    }

    def with_backend(backend: SDPBackend, work: Callable[[], object], amount: float) -> float:
        with sdpa_kernel(backend):
            return amount / device_seconds(work)

    for work, (shape, amount, unit, goal) in cases.items():
        ours, theirs = _attention(*shape, device, dtype)
        report.add(work, "llmc", amount / device_seconds(ours), unit, goal)
        for name, backend in _BACKENDS.items():
            report.add_peer(work, f"{name}, unpaged", partial(with_backend, backend, theirs, amount), unit)
