"""The one thread that owns the scheduler and the executor. Other threads send it work."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from llmc.base.errors import LlmcError, QueueFull
from llmc.runtime.jobs import Job
from llmc.runtime.sequence import Status
from llmc.runtime.stepper import Stepper

T = TypeVar("T")
CLOSED = "The engine is closed."


class Loop:
    def __init__(self, stepper: Stepper, max_waiting: int | None) -> None:
        self.stepper, self._max_waiting = stepper, max_waiting
        self.closed = False
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.RLock()  # a finaliser may close the engine from inside any call
        self._process = os.getpid()
        self._sent = self._received = 0
        self._thread = threading.Thread(target=self._run, name="llmc-steps", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return self._sent - self._received + len(self.stepper.scheduler.waiting)

    def submit(self, jobs: list[Job]) -> None:
        """All of them, or none."""
        self._check_process()
        most = self._max_waiting
        if most is not None and len(jobs) > most:
            raise LlmcError(f"A call with {len(jobs)} samples never fits a queue of {most} (max_waiting).")
        with self._lock:
            if most is not None and self.waiting + len(jobs) > most:
                raise QueueFull(f"The waiting queue is full ({most} requests). Try again later.")
            self._send(partial(self._add, jobs))
            self._sent += len(jobs)

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Their blocks come back before the next step."""
        for job in jobs:
            if job.status is not Status.FINISHED:
                self._inbox.put(partial(self.stepper.cancel, job))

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
            self.closed = True
            self._inbox.put(None)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise LlmcError("An engine does not survive a fork. Load it in the process that uses it.")

    def _send(self, message: Callable[[], None]) -> None:
        self._check_process()
        with self._lock:
            if self.closed:
                raise LlmcError(CLOSED)
            self._inbox.put(message)

    def _run(self) -> None:
        busy = False
        while True:
            while not busy or not self._inbox.empty():
                if (message := self._inbox.get()) is None:
                    self.stepper.close(LlmcError(CLOSED))
                    return
                message()
                busy = True
            busy = self.stepper.advance()

    def _add(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.stepper.add(job)
            self._received += 1
