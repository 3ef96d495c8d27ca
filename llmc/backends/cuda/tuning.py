"""Picks the fastest of several ways to do one thing, once for each kind of GPU, and remembers it."""

import hashlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial

import torch
import triton

from llmc.backends.cuda.calls import Call, call_all
from llmc.backends.cuda.gpu import Gpu
from llmc.backends.peers import ALONE, Peers
from llmc.base.disk_cache import recall, remember
from llmc.base.version import VERSION

Work = Callable[[], None]

_ROUND_SECONDS = 1e-3  # long enough to hide the wait that ends a round
_ROUNDS = 3
_TOLERATED_LOSS = 1.03  # in one trial, for a candidate that wins over all
_TIMED_LAYERS = 8  # together they overflow the L2 cache, as the layers of a step do


class Tuner:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._versions = [VERSION, torch.__version__, torch.version.cuda, triton.__version__]

    def fastest(
        self,
        key: object,
        candidates: Mapping[str, Callable[[], Work]],
        trials: Sequence[Work] = (lambda: None,),
        peers: Peers = ALONE,
    ) -> str:
        """Each candidate makes the work to time, and each trial sets up inputs to time it on.

        The first candidate stays unless another is faster in sum, and hardly slower in any trial.
        Candidates that hold collectives need `peers`: ranks time them together, and reach one verdict.
        """
        usual, *others = candidates
        if not self._gpu.captures:
            return usual
        identity = [self._gpu.name, self._versions, key, list(candidates)]
        entry = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]
        known = recall("tuning", entry).decode(errors="replace")
        if set(peers.gather(known)) == {known} and known in candidates:
            return known

        def seconds(name: str) -> list[float]:
            trials[0]()
            work = candidates[name]()
            return [self._seconds(work, trial, peers) for trial in trials]

        winner = usual
        best = baseline = seconds(usual)
        for name in others:
            try:
                times = seconds(name)
            except triton.OutOfResources:  # its tiles do not fit this GPU
                continue
            harmless = all(new <= old * _TOLERATED_LOSS for new, old in zip(times, baseline, strict=True))
            if harmless and sum(times) < sum(best):
                winner, best = name, times
        remember("tuning", entry, winner.encode())
        return winner

    def _seconds(self, work: Work, trial: Work, peers: Peers) -> float:
        def round_of(repeats: int) -> float:
            self._gpu.mark()()
            start = time.perf_counter()
            for _ in range(repeats):
                work()
            self._gpu.mark()()
            return max(peers.gather(time.perf_counter() - start)) / repeats

        trial()
        work()
        once = round_of(1)
        if once > 10 * _ROUND_SECONDS:
            return once
        return min(round_of(math.ceil(_ROUND_SECONDS / once)) for _ in range(_ROUNDS))

    def choose_kernels(self, calls: Sequence[Call], queries: int, trials: Sequence[Work]) -> None:
        """Give each call the fastest of its op's kernels. The like calls of all layers are timed as one."""
        alike: dict[str, list[Call]] = defaultdict(list)
        for call in calls:
            if call.op.candidates(queries, *call.inputs):
                alike[_describe(call, queries)].append(call)
        for key, group in alike.items():
            kernels = [{"usual": call.kernel} | call.op.candidates(queries, *call.inputs) for call in group]
            candidates = {}
            for name in kernels[0]:
                tried = [replace(call, kernel=own[name]) for call, own in zip(group, kernels, strict=True)]
                candidates[name] = partial(self._gpu.capture, partial(call_all, tried[:_TIMED_LAYERS]))
            winner = self.fastest(key, candidates, trials)
            if winner != "usual":
                group[0]()  # to compile the usual kernel, which steps that are not captured launch
            for call, own in zip(group, kernels, strict=True):
                call.kernel = own[winner]


def _describe(call: Call, queries: int) -> str:
    """What a kernel's speed depends on: not a layer's own scales, nor the size of a pool."""
    attributes = [bool(value) if isinstance(value, float) else value for value in astuple(call.op)]
    pools = call.op.in_place.values()
    tensors = [
        None if tensor is None else (tuple(tensor.shape[index in pools :]), tensor.dtype)
        for index, tensor in enumerate(call.inputs)
    ]
    return repr((call.op.op_type, attributes, tensors, queries))
