"""How much time and memory one rendering of a chat template may use."""

import math
import re
import time
from collections.abc import ItemsView, KeysView, Sized, ValuesView
from typing import Any, NoReturn, TypeVar

from llmc.base.errors import LlmcError

MAX_SECONDS = 3.0
# Sizes count characters. Both limits grow with the messages, so that a long chat is never refused.
MAX_VALUE_SIZE = 1 << 20
MAX_TOTAL_SIZE = 128 << 20
_MAX_INTEGER_BITS = 256
_MAX_FORMAT_LENGTH = 8192
_ITEM_SIZE = 8
_CONTAINERS = (list, tuple, set, ItemsView, KeysView, ValuesView)
# A format field whose width has four digits or more, or comes from an argument.
_WIDE_FIELD = {
    "%": re.compile(r"[%)][-+ #_^.\d]*(\d{4}|\*)"),
    "{": re.compile(r"\{[^{}:]*:[^{}]*(\d{4}|\{)"),
}

T = TypeVar("T")


class Budget:
    def __init__(self, variables: dict[str, Any]):
        given = _size(variables, math.inf)
        self._value_limit = MAX_VALUE_SIZE + 16 * given
        self._total_left: float = MAX_TOTAL_SIZE + 256 * given
        self._deadline = time.thread_time() + MAX_SECONDS  # processor time, so a busy machine fails no chat

    def charge(self, value: T) -> T:
        """Account for a value that the template has just made."""
        if time.thread_time() > self._deadline:
            _refuse(f"ran for more than {MAX_SECONDS:g} s")
        size = _size(value, self._value_limit)
        self._total_left -= size
        self._allow(size)
        return value

    def foresee(self, operation: str, subject: Any, arguments: list[Any]) -> None:
        """Refuse an operator, string method or `|filter` whose result would be too large to make at all."""

        def size(value: Any) -> float:
            return _size(value, self._value_limit)

        match operation, subject, arguments:
            case "**", int(), [int(power)]:
                self._allow(math.inf if power > _MAX_INTEGER_BITS else 0)
            case ("*", Sized() as items, [int(times)]) | ("*", int(times), [Sized() as items]):
                self._allow(size(items) * min(times, 1 << 64))
            case "join", _, [Sized() as items]:
                self._allow(len(items) * len(subject))
            case "|join", Sized(), [*given]:
                self._allow(len(subject) * sum(map(size, given)))
            case "|sum", Sized(), _ if any(isinstance(start, list | tuple) for start in arguments):
                self._allow(len(subject) * size(subject))  # each item copies all before it
            case "replace" | "|replace", _, [old, new, *_]:
                matches = size(subject) if isinstance(old, bytes) else str(subject).count(str(old))
                self._allow(matches * len(str(new)))
            case "|indent" | "|tojson", _, [_, *_]:
                width = max(value if isinstance(value, int) else size(value) for value in arguments)
                self._allow(width * (len(str(subject).splitlines()) + 1))
            case ("%" | "format", str() | bytes(), _) | ("|format", _, _):
                text, mark = str(subject), "{" if operation == "format" else "%"
                wide = len(text) > _MAX_FORMAT_LENGTH or _WIDE_FIELD[mark].search(text)
                self._allow(math.inf if wide else text.count(mark) * (1000 + size(arguments)))

    def _allow(self, size: float) -> None:
        if size > self._value_limit or self._total_left < 0:
            _refuse("asks for far more memory than these messages need")


def _size(value: Any, limit: float) -> float:
    """Roughly the length of `value` as text. Counting ends once past `limit`."""
    if isinstance(value, str):
        return len(value)
    total, pending = 0, [value]
    while pending and total <= limit:
        item = pending.pop()
        if isinstance(item, str | bytes):
            total += len(item)
        elif isinstance(item, int):
            if item.bit_length() > _MAX_INTEGER_BITS:
                return math.inf
        elif isinstance(item, dict):
            pending += (item.keys(), item.values())
        elif isinstance(item, _CONTAINERS):
            total += _ITEM_SIZE * (len(item) + 1)
            pending += item
    return total


def _refuse(cause: str) -> NoReturn:
    raise LlmcError(f"The model's chat template {cause}, and was stopped. Pass the prompt as text.")
