"""Drafts from a smaller or quantised engine with the same vocabulary.

It has a cache of its own, in which a shadow of each request lags behind and catches up when drafts are wanted. So a
request that gets none costs the draft nothing.
"""

from collections.abc import Mapping

import numpy as np

from llmc.backends.executor import Executor
from llmc.format.batch import SAMPLING, Batch
from llmc.format.manifest import Manifest
from llmc.runtime.cache import CacheManager
from llmc.runtime.jobs import Job, Outcome
from llmc.runtime.sequence import Status, Work
from llmc.runtime.speculation.proposer import Proposer
from llmc.runtime.step import Step
from llmc.text.prompts import Prompt


class Shadow(Job):
    """A request as the draft sees it. Its first `verified` tokens are the request's, and the rest are guesses."""

    def __init__(self, job: Job, tokens: list[int]) -> None:
        super().__init__(Prompt(tokens), job.max_length)
        self.job, self.verified, self.salt = job, len(tokens), job.salt
        self.room = 0  # how far its blocks reach
        # With the request's own seed the draft meets the same noise, and so draws alike wherever it predicts alike.
        settings = np.frombuffer(job.settings, SAMPLING).copy()
        settings["top_logprobs"] = -1
        self.settings = settings.tobytes()

    @property
    def guesses(self) -> tuple[int, ...]:
        return tuple(self.tokens[self.verified :])


class DraftEngine(Proposer):
    lead = 0  # how many of a request's first tokens its shadow leaves out

    def __init__(self, executor: Executor, manifest: Manifest, cost: float) -> None:
        self.cost = cost
        self._executor, self._context = executor, manifest.max_seq_len
        self.cache = CacheManager(executor.limits.groups, manifest.block_size)
        self.shadows: dict[Job, Shadow] = {}

    def propose(self, counts: Mapping[Job, int]) -> dict[Job, tuple[int, ...]]:
        """The first step catches up, as far as one step goes, so that no stream waits for a long prompt."""
        shadows: list[Shadow] = []
        work: list[Work[Job]] = []
        budget = self._executor.limits.tokens
        for job, count in counts.items():
            if budget <= 0 or len(work) == self._executor.limits.sequences:
                break
            if shadow := self._prepare(job, count, budget):
                start, stop = shadow.scheduled, min(shadow.verified, shadow.room, shadow.scheduled + budget)
                work.append(Work(shadow, start, stop, start, draws=count > 0 and stop == shadow.verified))
                shadows.append(shadow)
                budget -= stop - start
        while work:
            step = Step(work, self.cache.block_size)
            self._add_inputs(step.batch, work)
            self._executor.forward(step.batch)
            outcomes = step.outcomes(self._executor.sample(None)())
            work = [following for outcome in outcomes if (following := self._advance(outcome, counts))]
        return {shadow.job: shadow.guesses for shadow in shadows}

    def forget(self, job: Job) -> None:
        if shadow := self.shadows.pop(job, None):
            self.cache.release(shadow)

    def close(self) -> None:
        self._executor.close()

    def _prepare(self, job: Job, count: int, budget: int) -> Shadow | None:
        """The job's shadow, in step with it and with room to go on. Without room, the job gets no drafts."""
        if job.prompt.embeds is not None or len(job.tokens) + count > self._context:
            self.forget(job)
            return None
        shadow = self.shadows.get(job) or self._admit(job)
        if shadow is None:
            return None
        self._follow(shadow, job.tokens[self.lead + shadow.verified :])
        self.cache.publish(shadow, shadow.scheduled)
        stop = min(shadow.verified, shadow.scheduled + budget) + max(count - 1, 0)
        shadow.room = self.cache.reserve(shadow, shadow.scheduled, stop)
        if shadow.room <= shadow.scheduled:
            self.forget(job)
            return None
        return shadow

    def _admit(self, job: Job) -> Shadow | None:
        for preempted in [other for other in self.shadows if other.status is not Status.RUNNING]:
            self.forget(preempted)
        shadow = Shadow(job, job.tokens[self.lead :])
        cached = self.cache.cached_prefix(shadow) or 0
        if not self.cache.admit(shadow, cached, self.cache.headroom(())):
            return None
        shadow.scheduled, self.shadows[job] = cached, shadow
        return shadow

    def _follow(self, shadow: Shadow, new: list[int]) -> None:
        """Take the request's new tokens in the place of the guesses, and keep what was computed of the right ones."""
        right = next(
            (i for i, pair in enumerate(zip(shadow.guesses, new, strict=False)) if pair[0] != pair[1]), None
        )
        valid = shadow.verified + (len(new) if right is None else right)
        shadow.tokens[shadow.verified :] = new
        shadow.verified = len(shadow.tokens)
        shadow.scheduled = min(shadow.scheduled, valid, shadow.verified - 1)

    def _add_inputs(self, batch: Batch, work: list[Work[Job]]) -> None:
        """Whatever the draft reads beside tokens."""

    def _token_of(self, outcome: Outcome) -> int:
        return outcome.drawn[0].token

    def _advance(self, outcome: Outcome, counts: Mapping[Job, int]) -> Work[Job] | None:
        """Note a guess, and return the work for the next one if another is wanted."""
        shadow, stop = outcome.work.sequence, outcome.work.stop
        assert isinstance(shadow, Shadow)
        shadow.scheduled = stop
        if not outcome.drawn or outcome.drawn[0].token < 0:
            return None
        shadow.tokens.append(self._token_of(outcome))
        if len(shadow.guesses) >= counts[shadow.job] or stop >= shadow.room:
            return None
        return Work(shadow, stop, stop + 1, stop, draws=True)
