"""Turns logits into tokens on the device, where the next step can pick them up."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from llmc.backends.cuda import cutoff_kernels, sampling_kernels
from llmc.backends.cuda.gpu import Gpu
from llmc.backends.cuda.tuning import Tuner, Work
from llmc.format.batch import Batch, StepOutput, TokenMasks
from llmc.ops import device
from llmc.weights.recipes import Array

_MAX_SPREAD_ROWS = 64  # more fill a GPU with one program each


@dataclass(frozen=True)
class Draw:
    """Sampling, bound to one step's memory."""

    logits: Tensor
    inputs: Mapping[str, Tensor]  # the uploaded batch
    spread: bool  # whether several programs search each row for its cut-off
    plain: Work  # for batches with no top-k and no top-p
    filtered: Work


class Sampler:
    def __init__(self, gpu: Gpu, rows: int, vocabulary: int) -> None:
        self._gpu = gpu
        whole = triton.next_power_of_2(vocabulary)
        block = min(whole, 1 << 16 if device.current().large_tiles else 2048)
        self._row = {"VOCAB": vocabulary, "BLOCK": block}
        self._parts = parts = triton.cdiv(vocabulary, block)
        self._by_parts = {"PARTS": parts, "WIDE": triton.next_power_of_2(parts)}

        zeros = partial(torch.zeros, device=gpu.device)
        self.sampled = zeros(rows, dtype=torch.int32)
        self.cutoffs = zeros(rows, 2)
        self._scores = zeros(rows, parts)
        self._candidates = zeros(rows, parts, dtype=torch.int32)
        passes = min(rows, _MAX_SPREAD_ROWS), cutoff_kernels.PASSES.value
        self._tallies = zeros(*passes, parts, 16)
        self._found = zeros(*passes, dtype=torch.int32)

    def feed_back(self, token_ids: Tensor, feedback: Tensor) -> None:
        count = len(token_ids)
        grid = (triton.cdiv(count, 1024),)
        device.run(sampling_kernels.feed_back, grid, token_ids, feedback, self.sampled, count, BLOCK=1024)

    def launch(self, logits: Tensor, inputs: Mapping[str, Tensor], spread: bool = False) -> None:
        """Fill `sampled`, by the `sampling`, `given_tokens` and `drafts` of an uploaded batch."""
        rows, stride, settings = len(logits), logits.stride(0), inputs["sampling"]
        if spread:
            self._spread_cutoffs(logits, settings)
        else:
            kernel = cutoff_kernels.find_cutoffs
            device.run(kernel, (rows,), self.cutoffs, logits, settings, stride, **self._row, num_warps=8)
        best = self._scores, self._candidates
        device.run(
            sampling_kernels.find_candidates, (rows, self._parts), *best, logits, settings, self.cutoffs,
            stride, **self._row,
        )  # fmt: skip
        known = inputs["given_tokens"], inputs["drafts"]
        device.run(sampling_kernels.choose, (rows,), self.sampled, *best, *known, **self._by_parts)

    def _spread_cutoffs(self, logits: Tensor, settings: Tensor) -> None:
        rows, stride = len(logits), logits.stride(0)
        grid, peaks = (rows, self._parts), self._scores
        device.run(cutoff_kernels.find_peaks, grid, peaks, logits, stride, **self._row)
        search = self.cutoffs, self._tallies, self._found, peaks, settings
        for by_mass in (False, True):
            constants = {"BY_MASS": by_mass, **self._by_parts}
            for number in range(cutoff_kernels.PASSES.value):
                kernel = cutoff_kernels.tally_part
                device.run(kernel, grid, *search, logits, stride, number, **constants, **self._row)
            device.run(cutoff_kernels.end_search, (rows,), *search, **constants)

    def bind(self, logits: Tensor, inputs: Mapping[str, Tensor]) -> Draw:
        """For a step that is launched directly."""
        launch = partial(self.launch, logits, inputs)
        return Draw(logits, inputs, False, launch, launch)

    def capture(
        self, logits: Tensor, inputs: Mapping[str, Tensor], tuner: Tuner, trials: Sequence[Work],
    ) -> Draw:  # fmt: skip
        plain = self._gpu.capture(partial(self.launch, logits, inputs))
        spread = partial(self._gpu.capture, partial(self.launch, logits, inputs, spread=True))
        key = "cutoffs", tuple(logits.shape), str(logits.dtype)
        candidates: dict[str, Callable[[], Work]] = {"whole": lambda: plain, "spread": spread}
        spreads = len(logits) <= _MAX_SPREAD_ROWS and tuner.fastest(key, candidates, trials) == "spread"
        draw = Draw(logits, inputs, spreads, plain, spread() if spreads else plain)
        if self._gpu.real:
            self._warm_up(draw)
        return draw

    def _warm_up(self, draw: Draw) -> None:
        """Compile what only some batches launch."""
        self.launch(draw.logits[:1].float(), draw.inputs, draw.spread)
        everything = np.full((1, triton.cdiv(self._row["VOCAB"], 32)), -1, np.int32)
        self._mask(draw.logits, TokenMasks(np.zeros(1, np.int32), everything))

    def sample(self, draw: Draw, batch: Batch, masks: TokenMasks | None) -> Callable[[StepOutput], None]:
        """The returned function fills in the step's output, once the device has caught up."""
        settings = batch.sampling
        logits = draw.logits[: len(settings)]
        # First, since masks and edits may change the logits in place.
        logprobs = _LogProbabilities(self._gpu, logits, settings["top_logprobs"])
        if masks is not None and len(masks.rows):
            self._mask(logits, masks)
        cut = (settings["top_k"] > 0) | (settings["top_p"] < 1)
        filters = bool((cut & (settings["temperature"] > 0)).any())
        if len(batch.edits):
            self.launch(self._edited(logits, batch.edits), draw.inputs, draw.spread and filters)
        elif filters:
            draw.filtered()
        else:
            draw.plain()
        tokens = self._gpu.download(self.sampled[: len(settings)])
        logprobs.download(self.sampled)

        def fill(output: StepOutput) -> None:
            output.tokens = tokens.tolist()
            output.logprobs = {
                row: top for row, top in logprobs.by_row().items() if output.tokens[row] >= 0
            }

        return fill

    def _mask(self, logits: Tensor, masks: TokenMasks) -> None:
        rows, bits = self._gpu.upload(masks.rows), self._gpu.upload(masks.bits)
        grid = len(rows), self._parts
        device.run(sampling_kernels.apply_masks, grid, logits, rows, bits, logits.stride(0), **self._row)

    def _edited(self, logits: Tensor, edits: Array) -> Tensor:
        """In float32, since a small penalty would be lost in 16 bits."""
        words = self._gpu.upload(edits.view(np.int32).reshape(len(edits), -1))
        place = words[:, 0], words[:, 1]
        repetition, offset = words[:, 2:].view(torch.float32).unbind(1)
        edited = logits.float()
        values = edited[place]
        edited[place] = torch.where(values > 0, values / repetition, values * repetition) + offset
        return edited


class _LogProbabilities:
    """Those of the rows that want any. Only the sampled token's and the best few leave the device."""

    def __init__(self, gpu: Gpu, logits: Tensor, counts: Array) -> None:
        self._gpu, self._counts = gpu, counts
        self._rows = np.flatnonzero(counts >= 0)
        if len(self._rows):
            self._index = gpu.upload(self._rows)
            wanted = logits if len(self._rows) == len(logits) else logits[self._index]
            self._all = wanted.log_softmax(dim=1, dtype=torch.float32)

    def download(self, sampled: Tensor) -> None:
        if len(self._rows):
            chosen = sampled[self._index].long().clamp(min=0)[:, None]
            ids = torch.cat([chosen, self._all.topk(int(self._counts.max())).indices], dim=1)
            self._ids = self._gpu.download(ids)
            self._values = self._gpu.download(self._all.gather(1, ids))
            del self._all  # or a second step in flight would need room for its own

    def by_row(self) -> dict[int, dict[int, float]]:
        if not len(self._rows):
            return {}
        found = {}
        columns = self._rows.tolist(), self._ids.numpy(), self._values.numpy()
        for row, ids, values in zip(*columns, strict=True):
            wanted = slice(1 + self._counts[row])
            found[row] = dict(zip(ids[wanted].tolist(), values[wanted].tolist(), strict=True))
        return found
