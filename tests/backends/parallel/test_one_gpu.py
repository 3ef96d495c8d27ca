"""As much of the GPU path as one GPU can show."""

import pytest
import torch
import torch.distributed as distributed

import llmc
from llmc.backends.cuda.gpu import Gpu
from llmc.format.manifest import read_manifest
from llmc.format.options import LoadOptions
from llmc.ops import Collective
from tests.support import reference
from tests.support.checkpoints import random_prompts
from tests.support.oracles import TOLERANCE

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("tp", "pp"), [(2, 1), (1, 2)])
def test_two_ranks_share_a_gpu_over_gloo(tiny, built, workers, monkeypatch, tp, pp):
    monkeypatch.setenv("LLMC_SHARE_GPU", "1")
    model, prompts = reference.reference_model(tiny("llama")), random_prompts(5, 23, 70)
    with llmc.load(
        built(tiny("llama"), "cuda", tp=tp, pp=pp), None, 0.1, None, 64, max_batch_size=4
    ) as engine:
        assert len(workers()) == 2
        assert engine.logits(prompts[2]) == pytest.approx(
            reference.logits(model, prompts[2]), abs=TOLERANCE
        )
        completions = engine.generate(prompts, max_tokens=8, ignore_eos=True)
    assert [c.token_ids for c in completions] == [reference.greedy(model, prompt, 8) for prompt in prompts]


def test_nccl_collectives_replay_in_a_cuda_graph(tiny, built, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    folder = built(tiny("llama"), "cuda")
    gpu = Gpu(folder, read_manifest(folder), LoadOptions())
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with gpu.active():
            x, gathered = torch.zeros(3, 16, device=gpu.device), torch.zeros(3, 13, device=gpu.device)
            scratch = torch.zeros(x.nbytes, dtype=torch.uint8, device=gpu.device)

            def step():
                Collective("all_reduce", 1).launch([x], scratch, x.add_(1))
                Collective("all_gather", 1, 13).launch([gathered], scratch, x)

            replay = gpu.capture(step)
            assert replay is not step
            for seed in range(2):
                values = torch.randn(3, 16, generator=torch.Generator().manual_seed(seed))
                x.copy_(values)
                replay()
                assert torch.equal(gathered.cpu(), values[:, :13] + 1)
            del replay  # NCCL cannot shut down while a graph holds its communicator
    finally:
        distributed.destroy_process_group()
