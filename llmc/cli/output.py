"""How commands print. Text from a checkpoint, a model or a user never reaches a terminal as commands to it."""

import io
import sys
from collections.abc import Mapping
from typing import Any

from llmc.base.errors import printable
from llmc.base.memory import format_bytes


class _Terminal(io.TextIOWrapper):
    def write(self, text: str) -> int:
        return super().write(printable(text))


def guard_streams() -> None:
    """Results stay exact in a pipe or a file. Standard error also carries progress bars, so `note` guards that."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
        if sys.stdout.isatty():
            encoding, errors = sys.stdout.encoding, sys.stdout.errors
            sys.stdout = _Terminal(sys.stdout.buffer, encoding, errors, line_buffering=True)


def note(message: str) -> None:
    """A line on standard error."""
    if sys.stderr:
        print(printable(message), file=sys.stderr, flush=True)


def one_line(text: str) -> str:
    """A label or the like, as a cell of a table."""
    return printable(" ".join(text.split()))


def print_facts(facts: Mapping[str, Any], labels: Mapping[str, str]) -> None:
    """A line for each value that is not empty. One whose name holds "bytes" is a size."""
    rows = {
        labels.get(name, name.replace("_", " ")): _show(name, value)
        for name, value in facts.items()
        if value not in (None, [], {})
    }
    width = max(map(len, rows))
    for label, text in rows.items():
        print(printable(f"{label:<{width}}  {text}"))


def _show(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_show(key, item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(_show(name, item) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) and "bytes" in name:
        return format_bytes(value)
    if isinstance(value, float):
        return f"{value:,.2f}"
    return f"{value:,}" if isinstance(value, int) else str(value).replace("\n", r"\n")
