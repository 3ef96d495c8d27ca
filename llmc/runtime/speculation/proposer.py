"""What the three kinds of draft have in common."""

from collections.abc import Mapping, Sequence

from llmc.runtime.jobs import Job, Outcome


class Proposer:
    """This one guesses nothing."""

    default_tokens = 4  # the most drafts for one step of one request, unless `draft_tokens` says
    cost = 0.0  # of guessing one token for every request, as a share of a step of the engine
    taps: Sequence[int] = ()  # the engine's layer outputs that it reads

    def propose(self, counts: Mapping[Job, int]) -> dict[Job, tuple[int, ...]]:
        """Up to that many guesses at each job's next tokens. It may leave a job out."""
        return {}

    def observe(self, outcome: Outcome) -> None:
        """A step of a job that goes on has been committed."""

    def forget(self, job: Job) -> None:
        """The job has ended."""

    def close(self) -> None:
        """Free what it holds."""
