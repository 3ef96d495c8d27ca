"""The errors and warnings that users see. Each names the cause and the way out."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class LlmcError(Exception):
    """Base of every error a user can cause."""


class CheckFailed(LlmcError):
    """An engine's outputs differ from its golden's."""


class QueueFull(LlmcError):
    """Too many requests are waiting. The same request may succeed later."""


class LlmcWarning(UserWarning):
    """The work goes on, but not quite as the user may expect."""


def warn(message: str) -> None:
    warnings.warn(message, LlmcWarning, stacklevel=2)


@contextmanager
def errors_about(place: object) -> Iterator[None]:
    """Start any LlmcError of the block with the prompt or file that it is about."""
    try:
        yield
    except LlmcError as error:
        raise LlmcError(f"{place}: {error}") from None


def brief(value: object, limit: int = 60) -> str:
    """A value from a user's file, short enough for a message."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def some(names: list[str], limit: int = 5) -> str:
    """The first few of many names."""
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
