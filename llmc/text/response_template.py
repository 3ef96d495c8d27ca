"""A response template, in transformers' format: the marks round text, reasoning and tool calls."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from llmc.base.errors import LlmcError, brief
from llmc.text.options import Tool
from llmc.text.response_values import PATTERN_SECONDS, READERS, transformed, typed

_ROLES = {"content": "text", "tool_calls": "calls"} | dict.fromkeys(
    ("reasoning_content", "thinking", "reasoning"), "reasoning"
)
_FIELD_KEYS = {
    *("open", "open_pattern", "close", "close_pattern", "content", "content_args"),
    *("repeats", "join", "optional", "transform", "transform_each"),
}
# What the readers raise for text that is not in their form.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError, MemoryError)


class Mark:
    """What opens or closes a region."""

    def __init__(self, pattern: str, literals: Sequence[str] = ()):
        self.literals = literals
        self._whole = regex.compile(pattern, regex.DOTALL)
        # No text holds a surrogate, so this matches only in part: wherever the mark reaches the text's end.
        self._growing = regex.compile(f"(?:{pattern})\ud800", regex.DOTALL)

    def find(self, text: str, start: int) -> Any:
        return self._whole.search(text, start, timeout=PATTERN_SECONDS)

    def find_all(self, text: str) -> list[Any]:
        return list(self._whole.finditer(text, timeout=PATTERN_SECONDS))

    def undecided_from(self, text: str, start: int) -> int:
        """The first place where more text could still make, or change, a match."""
        patterns = self._growing, self._whole  # only the second tells of a look-ahead that reaches the end
        matches = [one.search(text, start, partial=True, timeout=PATTERN_SECONDS) for one in patterns]
        return min((found.start() for found in matches if found and found.partial), default=len(text))


@dataclass(frozen=True, eq=False)
class Field:
    role: str | None  # "text", "reasoning" or "calls"; any other field is left out of the answer
    open: Mark | None  # without one, the field takes all that no other does
    close: Mark | None
    spec: Mapping[str, Any]

    @property
    def reader(self) -> str:
        return str(self.spec.get("content", "text"))

    @property
    def options(self) -> Mapping[str, Any]:
        return self.spec.get("content_args") or {}

    def calls(
        self,
        body: str,
        captures: dict[str, str],
        tools: Sequence[Tool],
    ) -> list[dict[str, Any]] | None:
        """The name and arguments of each call in a region, or None if it holds something else."""
        try:
            value = READERS[self.reader](body, self.options)
            if self.spec.get("transform_each"):
                value = [transformed(self.spec["transform"], captures | item) for item in value]
            elif self.spec.get("transform") is not None:
                value = transformed(self.spec["transform"], captures | {"content": value})
            calls = [self._call(item, tools) for item in (value if isinstance(value, list) else [value])]
            json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()
        except _MALFORMED:
            return None
        return calls or None

    def _call(self, item: dict[str, Any], tools: Sequence[Tool]) -> dict[str, Any]:
        function = item["function"] if isinstance(item.get("function"), dict) else item
        name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise TypeError("A call has a name and a mapping of arguments.")
        tool = next((tool for tool in tools if tool.name == name), None)
        if tool is None and function.keys().isdisjoint(("arguments", "parameters")):
            raise TypeError("A mapping with a name is not a call for that alone.")
        if tool and tool.parameters and "value_parser_by" not in self.options:
            schemas = tool.parameters.get("properties", {})
            was_typed = self.reader not in ("xml-inline", "kv-lines")
            arguments = {key: typed(value, schemas.get(key), was_typed) for key, value in arguments.items()}
        return {"name": name, "arguments": arguments}


def read_template(template: Mapping[str, Any]) -> tuple[list[Field], Mark | None]:
    """Its fields, and what starts the assistant's turn in a prompt."""
    try:
        if template.get("version", 1) != 1:
            raise ValueError(f"its version is {brief(template['version'])}, not 1")
        fields = [_field(name, spec) for name, spec in template["fields"].items()]
        return fields, _mark(template, "start_anchor")
    except (*_MALFORMED, regex.error) as error:
        raise LlmcError(f"The tokenizer's response_template cannot be used: {error}.") from None


def _field(name: str, spec: Mapping[str, Any]) -> Field:
    if unknown := spec.keys() - _FIELD_KEYS:
        raise ValueError(f"llmc does not know the key {brief(min(unknown))} of `{name}`")
    field = Field(_ROLES.get(name), _mark(spec, "open"), _mark(spec, "close"), spec)
    if field.reader not in READERS:
        raise ValueError(f"llmc does not know the content {brief(field.reader)} of `{name}`")
    return field


def _mark(spec: Mapping[str, Any], key: str) -> Mark | None:
    if key not in spec:
        return Mark(spec[f"{key}_pattern"]) if f"{key}_pattern" in spec else None
    literals = [spec[key]] if isinstance(spec[key], str) else spec[key]
    return Mark("|".join(map(regex.escape, sorted(literals, key=len, reverse=True))), literals)
