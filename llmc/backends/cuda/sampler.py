"""Turns logits into tokens on the device, where the next step can pick them up."""

from collections.abc import Callable

import numpy as np
import torch
import triton

from llmc.backends.cuda import sampling_kernels as kernels
from llmc.backends.cuda.gpu import Gpu
from llmc.format.batch import REJECTED, Batch, StepOutput, TokenMasks
from llmc.ops import device


class Sampler:
    def __init__(self, gpu: Gpu, rows: int, vocabulary: int) -> None:
        self._gpu, self._vocabulary = gpu, vocabulary
        whole = triton.next_power_of_2(vocabulary)
        self._block = min(whole, 1 << 16 if device.current().large_tiles else 2048)
        self._parts = triton.cdiv(vocabulary, self._block)
        self.sampled = torch.zeros(rows, dtype=torch.int32, device=gpu.device)
        self._cutoffs = torch.zeros(rows, 2, device=gpu.device)
        self._scores = torch.zeros(rows, self._parts, device=gpu.device)
        self._candidates = torch.zeros(rows, self._parts, dtype=torch.int32, device=gpu.device)

    def feed_back(self, token_ids: torch.Tensor, feedback: torch.Tensor) -> None:
        grid = (triton.cdiv(len(token_ids), 1024),)
        device.run(kernels.feed_back, grid, token_ids, feedback, self.sampled, len(token_ids), BLOCK=1024)

    def launch(self, logits: torch.Tensor, settings: torch.Tensor) -> None:
        rows, stride, row = len(logits), logits.stride(0), {"VOCAB": self._vocabulary, "BLOCK": self._block}
        device.run(kernels.find_cutoffs, (rows,), self._cutoffs, logits, settings, stride, **row, num_warps=8)
        best = self._scores, self._candidates
        device.run(kernels.find_candidates, (rows, self._parts), *best, logits, settings, self._cutoffs, stride, **row)
        block = triton.next_power_of_2(self._parts)
        device.run(kernels.choose, (rows,), self.sampled, *best, PARTS=self._parts, BLOCK=block)

    def finish(
        self, logits: torch.Tensor, settings: torch.Tensor, batch: Batch, masks: TokenMasks | None
    ) -> Callable[[StepOutput], None]:
        """What only some steps need, after `launch`: penalties, and log-probabilities.

        The returned function fills in the step's output once the device has caught up.
        """
        gpu, counts = self._gpu, batch.sampling["top_logprobs"]
        rows = np.flatnonzero(counts >= 0)
        if len(rows):
            index = torch.from_numpy(rows).to(gpu.device, non_blocking=True)
            logprobs = logits[index].log_softmax(dim=1, dtype=torch.float32)
        if len(batch.edits) or masks is not None:
            fields = (torch.from_numpy(batch.edits[name].copy()) for name in batch.edits.dtype.names or ())
            row, token, repetition, offset = (field.to(gpu.device, non_blocking=True) for field in fields)
            edited = logits.float()
            values = edited[row, token]
            edited[row, token] = torch.where(values > 0, values / repetition, values * repetition) + offset
            if masks is not None:
                masked, bits = (torch.from_numpy(part).to(gpu.device, non_blocking=True) for part in masks)
                allowed = bits[:, :, None] >> torch.arange(32, device=gpu.device) & 1
                edited[masked] += allowed.flatten(1)[:, : self._vocabulary].log()
            self.launch(edited, settings)
        if (batch.given_tokens >= 0).any():
            given = torch.from_numpy(batch.given_tokens).to(gpu.device, non_blocking=True)
            drawn = self.sampled[: len(given)]
            drawn.copy_(torch.where((given >= 0) & (drawn >= 0), given, drawn))
        tokens = gpu.download(self.sampled[: len(counts)])
        if len(rows):
            chosen = self.sampled[index].long().clamp(min=0)[:, None]
            ids = torch.cat([chosen, logprobs.topk(int(counts.max())).indices], dim=1)
            ids, values = gpu.download(ids), gpu.download(logprobs.gather(1, ids))

        def fill(output: StepOutput) -> None:
            output.tokens = tokens.tolist()
            for row in np.flatnonzero(batch.drafts >= 0).tolist():
                if output.tokens[row] != batch.drafts[row]:
                    output.tokens[row + 1] = REJECTED
            for place, row in enumerate(rows.tolist()):
                wanted = slice(1 + int(counts[row]))
                output.logprobs[row] = dict(
                    zip(ids[place, wanted].tolist(), values[place, wanted].tolist(), strict=True)
                )

        return fill
