"""Runs a stream of prompts through an engine, many at a time, and hands the results back in input order."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from queue import Queue
from typing import TYPE_CHECKING, Any

import click

from llmc.base.errors import LlmcError
from llmc.format.prompt_files import Line, read_prompts

if TYPE_CHECKING:
    from llmc.runtime.jobs import Job
    from llmc.runtime.runtime import Runtime

# Makes a prompt's jobs, which report to the given function.
MakeJobs = Callable[[Any, Callable[[Any], None]], list["Job"]]


class Requests:
    """A bad prompt is reported in its place, and the rest go on."""

    def __init__(self, texts: Sequence[str], input_path: str | None, input_format: str, as_json: bool) -> None:
        if bool(texts) == (input_path is not None):
            raise click.UsageError("Give either text or --input FILE; `--input -` reads standard input.")
        self._noun, self._as_json = "Prompt" if texts else "Line", as_json
        self._lines: Iterable[Line] = [Line(number, text) for number, text in enumerate(texts, 1)]
        if input_path is not None:
            self._lines = read_prompts(input_path, input_format)
        self.total = self.failed = 0

    def run(self, runtime: "Runtime", make_jobs: MakeJobs, count: int = 1) -> Iterator[tuple[Line, list[Any] | None]]:
        """Each line with its `count` results, or with None once its error has been reported."""
        from llmc.runtime.jobs import settle

        ahead: Queue[tuple[Line, list[Future[Any]]] | Exception | None]
        ahead = Queue(max(1, 4 * runtime.loop.executor.limits.sequences // count))

        def start(line: Line) -> list[Future[Any]]:
            futures: list[Future[Any]] = [Future() for _ in range(count)]
            try:
                if line.error:
                    raise LlmcError(line.error)
                runtime.loop.submit(make_jobs(line.prompt, settle(futures)))
            except LlmcError as error:
                settle(futures)(error)
            return futures

        def read() -> None:
            try:
                for line in self._lines:
                    ahead.put((line, start(line)))
                ahead.put(None)
            except Exception as error:
                ahead.put(error)

        # On a thread of its own, so that a pipe which pauses holds back no finished result.
        threading.Thread(target=read, name="llmc-input", daemon=True).start()
        while (item := ahead.get()) is not None:
            if isinstance(item, Exception):
                raise item
            line, results = item[0], None
            self.total += 1
            try:
                results = [future.result() for future in item[1]]
            except LlmcError as error:
                self._report(line, error)
            yield line, results

    def _report(self, line: Line, error: LlmcError) -> None:
        self.failed += 1
        click.echo(f"Error: {self._noun} {line.number}: {error}", err=True)
        if self._as_json:
            print_record(line, {"error": str(error), "line": line.number})

    def finish(self) -> None:
        """Ends the command with status 2 if anything failed."""
        if not self.total:
            raise LlmcError("The input holds no prompts.")
        if self.failed:
            if self.total > 1:
                click.echo(f"{self.failed} of {self.total} prompts failed.", err=True)
            raise click.exceptions.Exit(2)


def print_record(line: Line, fields: dict[str, Any]) -> None:
    record = fields if line.id is None else {"id": line.id, **fields}
    print(json.dumps(record), flush=True)
