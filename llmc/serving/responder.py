"""The thread that sends responses and notices cancellations, so that no step waits for the server."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import triton_python_backend_utils as triton

from llmc.runtime.jobs import Job
from llmc.serving.backend import error_response, explain, log, response
from llmc.serving.reply import Reply

_FINAL = triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL
_SWEEP_SECONDS, _SWEEP_SIZE = 0.05, 64


class Responder:
    """Triton must be asked whether a request was cancelled, which costs a round trip between processes.

    So it is asked about a request whenever that has new results, and about the others in turn, a few at each sweep.
    """

    def __init__(self, cancel: Callable[[list[Job]], None]) -> None:
        self._cancel = cancel
        self._senders: dict[Reply, Any] = {}
        self._events: SimpleQueue[tuple[Reply, Any, float] | None] = SimpleQueue()
        self._swept_at, self._turn = 0.0, 0
        self._thread = threading.Thread(target=self._run, name="llmc-responses", daemon=True)
        self._thread.start()

    def open(self, reply: Reply, sender: Any) -> None:
        self._senders[reply] = sender

    def deliver(self, reply: Reply, result: Any) -> None:
        """From any thread. An exception ends the request, and None only has it looked at."""
        self._events.put((reply, result, time.monotonic()))

    def close(self) -> None:
        """Whatever was delivered before is still sent."""
        self._events.put(None)
        self._thread.join()

    def _run(self) -> None:
        while self._round():
            pass

    def _round(self) -> bool:
        """Attend to all that has been delivered. False once closed."""
        events = []
        with suppress(Empty):
            events.append(self._events.get(timeout=_SWEEP_SECONDS if self._senders else None))
        events += [self._events.get() for _ in range(self._events.qsize())]
        news: dict[Reply, list[tuple[Any, float]]] = {}
        for reply, result, when in filter(None, events):
            news.setdefault(reply, []).extend([] if result is None else [(result, when)])
        if time.monotonic() - self._swept_at > _SWEEP_SECONDS:
            self._swept_at, everyone = time.monotonic(), list(self._senders)
            self._turn = self._turn + _SWEEP_SIZE if self._turn + _SWEEP_SIZE < len(everyone) else 0
            for reply in everyone[self._turn :][:_SWEEP_SIZE]:
                news.setdefault(reply, [])
        for reply, results in news.items():
            if reply in self._senders:
                self._attend(reply, results)
        return None not in events

    def _attend(self, reply: Reply, results: list[tuple[Any, float]]) -> None:
        sender = self._senders[reply]
        try:
            for result, when in results:
                if isinstance(result, Exception):
                    raise result
                reply.receive(result, when)
            if not reply.done and reply.jobs and sender.is_cancelled():
                return self._end(reply, error_response("CANCELLED", "The request was cancelled."))
            outputs = reply.outputs() if results else None
            if outputs is not None and reply.done:
                self._end(reply, response(outputs))
            elif outputs is not None:
                sender.send(response(outputs))
        except Exception as error:
            self._end(reply, error_response(*explain(error)))

    def _end(self, reply: Reply, last: Any) -> None:
        self._cancel(reply.jobs)
        reply.jobs = []  # they refer back to the reply, and a cycle would wait for the collector
        try:
            self._senders[reply].send(last, _FINAL)
        except Exception as error:
            log(f"A response could not be sent: {error}. In a container, /dev/shm may be full: raise --shm-size.")
        del self._senders[reply]
