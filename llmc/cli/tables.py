"""Named values as aligned plain text."""

from collections.abc import Mapping
from typing import Any

from llmc.base.memory import format_bytes


def print_facts(facts: Mapping[str, Any], labels: Mapping[str, str]) -> None:
    """A line for each value that is not empty. One whose name holds "bytes" is a size."""
    rows = {
        labels.get(name, name.replace("_", " ")): _show(name, value)
        for name, value in facts.items()
        if value not in (None, [], {})
    }
    width = max(map(len, rows))
    for label, text in rows.items():
        print(f"{label:<{width}}  {text}")


def _show(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key} {_show(key, item)}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(_show(name, item) for item in value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float) and "bytes" in name:
        return format_bytes(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}" if isinstance(value, float) else str(value)
