"""The one thread that owns the scheduler and the executor. Other threads send it work."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from llmc.backends.executor import Executor
from llmc.base.errors import LlmcError, QueueFull
from llmc.format.batch import StepOutput
from llmc.runtime.jobs import Job
from llmc.runtime.scheduler import Scheduler
from llmc.runtime.step import Step

T = TypeVar("T")
_CLOSED = "The engine is closed."


class Loop:
    def __init__(self, executor: Executor, scheduler: Scheduler[Job], max_waiting: int | None) -> None:
        self.executor, self.scheduler, self._max_waiting = executor, scheduler, max_waiting
        self.generated_tokens = 0
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.RLock()  # a finaliser may close the engine from inside any call
        self._closed, self._process = False, os.getpid()
        self._sent = self._received = 0
        self._in_flight: deque[tuple[Step, Callable[[], StepOutput]]] = deque()
        self._thread = threading.Thread(target=self._run, name="llmc-steps", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return self._sent - self._received + len(self.scheduler.waiting)

    def submit(self, jobs: list[Job]) -> None:
        self._check_process()
        if self._max_waiting is not None and len(jobs) > self._max_waiting:
            raise LlmcError(f"A call with {len(jobs)} samples never fits a queue of {self._max_waiting} (max_waiting).")
        with self._lock:
            if self._max_waiting is not None and self.waiting + len(jobs) > self._max_waiting:
                raise QueueFull(f"The waiting queue is full ({self._max_waiting} requests). Try again later.")
            self._send(lambda: self._add(jobs))
            self._sent += len(jobs)

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Their blocks come back before the next step."""
        for job in jobs:
            if not job.finished:
                self._inbox.put(lambda job=job: self._end(job))  # type: ignore[misc]

    @contextmanager
    def running(self, jobs: list[Job]) -> Iterator[None]:
        """Submit jobs, and cancel whatever is left of them when the block ends."""
        self.submit(jobs)
        try:
            yield
        finally:
            self.cancel(jobs)

    def call(self, function: Callable[[], T]) -> T:
        """Run a function on the loop's thread, between steps."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(function())
            except Exception as error:
                result.set_exception(error)

        self._send(run)
        return result.result()

    def close(self, wait: bool = True) -> None:
        """Unfinished jobs get an error, once the step that is running has ended."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self._closed = True
            self._inbox.put(None)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise LlmcError("An engine does not survive a fork. Load it in the process that uses it.")

    def _send(self, message: Callable[[], None]) -> None:
        self._check_process()
        with self._lock:
            if self._closed:
                raise LlmcError(_CLOSED)
            self._inbox.put(message)

    def _run(self) -> None:
        busy = False
        while True:
            while not busy or not self._inbox.empty():
                if (message := self._inbox.get()) is None:
                    self._fail([*self.scheduler.running, *self.scheduler.waiting], LlmcError(_CLOSED))
                    self.executor.close()
                    return
                message()
                busy = True
            try:
                busy = self._advance()
            except Exception as error:
                in_flight = [job for step, _ in self._in_flight for job, _, _ in step.work]
                self._in_flight.clear()
                self._fail([*self.scheduler.running, *in_flight], _explained(error))

    def _advance(self) -> bool:
        """Start a step if one can start, and finish the oldest if no more may. False when idle."""
        limits, scheduler = self.executor.limits, self.scheduler
        # A job that must see its last token would otherwise sit out every second step.
        must_wait = limits.feeds_back and any(job.pending and not job.runs_ahead for job in scheduler.running)
        work = [] if must_wait and self._in_flight else scheduler.schedule()
        if work:
            step = Step(work, scheduler.block_size)
            self._in_flight.append((step, self.executor.submit(step.batch)))
        if self._in_flight and (not work or len(self._in_flight) == limits.depth):
            step, result = self._in_flight[0]
            self._finish(step, result())
            self._in_flight.popleft()
            return True
        return bool(work)

    def _finish(self, step: Step, output: StepOutput) -> None:
        for job, _, stop in step.work:
            self.scheduler.computed(job, stop)
        for job, rows in step.rows(output):
            self._tell(job, job.on_rows, rows)
        for job, token, logprobs in step.tokens(output):
            job.pending -= 1
            self.generated_tokens += not job.finished
            self._tell(job, job.on_token, token, logprobs)

    def _tell(self, job: Job, handler: Callable[..., bool], *results: Any) -> None:
        try:
            if not job.finished and handler(*results):
                self._end(job)
        except Exception as error:
            self._fail([job], error)

    def _add(self, jobs: list[Job]) -> None:
        for job in jobs:
            if job.adapter and not job.adapter.loaded:
                self._fail([job], LlmcError(f"Adapter {job.adapter.name!r} was unloaded."))
            elif not job.finished:
                self.scheduler.add(job)
            self._received += 1

    def _end(self, job: Job) -> None:
        job.finished = True
        self.scheduler.remove(job)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        for job in jobs:
            if not job.finished:
                self._end(job)
                with suppress(Exception):  # one broken listener must not stop the others
                    job.on_error(error)


def _explained(error: Exception) -> Exception:
    if isinstance(error, MemoryError):
        return LlmcError(f"A step ran out of memory ({error}). Lower max_batch_tokens or memory_fraction.")
    return error
