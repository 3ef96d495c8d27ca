"""What the responder needs of a request in flight."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from llmc.base.errors import LlmcError
from llmc.runtime.handle import Handle
from llmc.runtime.runtime import Runtime
from llmc.weights.recipes import Array

Deliver = Callable[[Any], None]
Explain = Callable[[Exception], tuple[str, str]]  # Triton's name for an error's kind, and its message


class EngineFailure(LlmcError):
    """A request was accepted and then failed, so it is not the client's fault."""


def from_engine(deliver: Deliver) -> Deliver:
    """The listener for a request that the runtime has accepted."""
    return lambda result: deliver(EngineFailure(result) if isinstance(result, LlmcError) else result)


class Reply(ABC):
    """Gathers the results of a request into responses. Only `start` runs off the responder's thread."""

    done = False
    is_quick = False  # whether `start` may hold up the requests behind it

    def __init__(self) -> None:
        self.handles: list[Handle] = []

    @abstractmethod
    def start(self, runtime: Runtime, deliver: Deliver) -> None:
        """Check the request and start it. What goes to `deliver` comes back to `receive`."""

    @abstractmethod
    def receive(self, result: Any, when: float) -> None:
        """Sets `done` at the last result."""

    @abstractmethod
    def outputs(self) -> dict[str, Array] | None:
        """The response that is due now, if one is. One is always due once `done`."""
