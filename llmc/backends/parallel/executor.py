"""The executor of an engine with several ranks: every step goes to all of them, and the last stage answers."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from llmc.backends.executor import Limits
from llmc.backends.parallel.launch import Seat, start_worker, torchrun_seat
from llmc.backends.parallel.placement import place
from llmc.base.errors import LlmcError
from llmc.format.batch import Batch, StepOutput
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions


def open_ranks(folder: Path, manifest: Manifest, options: LoadOptions) -> "ParallelExecutor":
    """Under torchrun this returns in rank 0 alone."""
    seat = torchrun_seat(manifest)
    if seat and seat.rank:
        _stand_by(folder, seat)
    place(folder, manifest, options, seat or Seat(0, 0, manifest.ranks, "", 0))  # refuse before any starts
    return ParallelExecutor(folder, manifest, options, seat)


def _stand_by(folder: Path, seat: Seat) -> NoReturn:
    """Run this process's rank until the engine closes, and skip the rest of the program, which is rank 0's."""
    worker = start_worker(folder, seat)
    try:
        raise SystemExit(1 if worker.wait() else 0)
    finally:
        worker.kill()


class ParallelExecutor:
    def __init__(self, folder: Path, manifest: Manifest, options: LoadOptions, seat: Seat | None) -> None:
        from llmc.backends.parallel.team import Team

        self._shards = manifest.tp
        self._team = Team(folder, manifest.ranks, seat)
        try:
            answers = self._team.ask({"options": asdict(options), "files": manifest.files})()
        except BaseException:
            self.close()
            raise
        self.limits = Limits(**answers[0])
        if manifest.pp > 1:  # tokens are sampled in the last stage, so the first gets them from the host
            self.limits = replace(self.limits, depth=manifest.pp, feeds_back=False)

    def submit(self, batch: Batch) -> Callable[[], StepOutput]:
        wait = self._team.ask({"batch": vars(batch)})

        def result() -> StepOutput:
            stages = wait()[:: self._shards]
            logprobs = {row: dict(top) for row, top in stages[-1].pop("logprobs")}  # JSON has no integer keys
            output = StepOutput(**stages[-1], logprobs=logprobs)
            if output.taps is not None:
                output.taps = np.concatenate([stage["taps"] for stage in stages])
            return output

        return result

    def load_adapter(self, slot: int, folder: Path) -> None:
        for answer in self._team.ask({"slot": slot, "folder": str(folder.absolute())})():
            if "refusal" in answer:
                raise LlmcError(answer["refusal"])

    def close(self) -> None:
        self._team.close()
