"""Files of prompts: plain text or JSON Lines, from a path or standard input."""

import codecs
import io
import json
import re
import stat
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llmc.base.errors import LlmcError, brief, some, warn

MAX_LINE_CHARACTERS = 16 << 20
FORMATS = ("auto", "text", "jsonl")
_SUFFIX_FORMATS = {".txt": "text", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_TEXT, _IDS, _CHAT = "a string", "a list of token ids", "a list of chat messages"
_ANY = (_TEXT, _IDS, _CHAT)
_PROMPT_KEYS = {
    "prompt": _ANY,
    "text": _ANY,
    "input": _ANY,
    "token_ids": (_IDS,),
    "input_ids": (_IDS,),
    "messages": (_CHAT,),
}
# Data sets keep these beside a chat. Other keywords go in `params`, since a column such as `choices` is only data.
CHAT_KEYS = ("tools", "tool_choice", "chat_template_kwargs", "continue_final_message")
# Columns that were more likely meant as keywords.
_KEYWORDS = {
    *CHAT_KEYS, "prompt_name", "dimensions", "normalize", "truncate", "adapter", "max_tokens", "min_tokens",
    "temperature", "top_p", "top_k", "stop", "stop_token_ids", "json_schema",
}  # fmt: skip
_RECORD_START = re.compile(rf'\[?\s*\{{\s*"({"|".join(_PROMPT_KEYS)}|id|role)"\s*:', re.IGNORECASE)
# The first line of an indented document, or of an array that has an item a line.
_DOCUMENT_START = re.compile(r'[\[{\s]+|\{\s*"[^"]*"\s*:\s*[\[{]|\[\s*\{.*\},')

# Valid text never decodes to a lone surrogate, so one can mark the place of invalid bytes.
_INVALID = "\udfff"
codecs.register_error("llmc.mark", lambda error: (_INVALID, error.end))


@dataclass(frozen=True)
class Line:
    """Holds a prompt or an error, never both. A tuple is a pair of texts."""

    number: int
    prompt: str | list[int] | list[dict] | tuple[str, str] | None = None
    error: str | None = None
    id: object = None
    params: dict[str, Any] = field(default_factory=dict)  # keywords for this prompt alone


def read_prompts(path: str, format: str = "auto") -> Iterator[Line]:
    """A Line for each non-blank line of the file, as it arrives. "-" is standard input."""
    if format == "auto":
        format = _SUFFIX_FORMATS.get(Path(path).suffix.lower(), "auto")
    if path == "-" and sys.stdin is None:
        raise LlmcError("Standard input is closed. Give the name of a file.")
    # Checked now, and opened at the first line, so that a mistyped name costs no loading of an engine.
    try:
        if path != "-" and stat.S_ISDIR(Path(path).stat().st_mode):
            raise _cannot_read(path, "it is a folder")
    except OSError as error:
        raise _cannot_read(path, error.strerror) from None
    name = "standard input" if path == "-" else path
    return _read(_text_lines(path, name), name, format)


def _cannot_read(name: str, cause: str | None) -> LlmcError:
    return LlmcError(f"Cannot read {name}: {cause}. Give a text or JSON Lines file.")


def _text_lines(path: str, name: str) -> Iterator[str]:
    """Of a line that is over the limit, only enough is kept to show that it is."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "llmc.mark")
            while line := (rest := text.readline(MAX_LINE_CHARACTERS + 1)):
                while rest and not rest.endswith("\n"):
                    rest = text.readline(MAX_LINE_CHARACTERS)
                yield line.removesuffix("\n")
    except OSError as error:
        raise _cannot_read(name, error.strerror) from None


def _read(lines: Iterator[str], name: str, format: str) -> Iterator[Line]:
    first, guessed = True, format == "auto"
    for number, text in enumerate(lines, 1):
        if error := _unreadable(text):
            yield Line(number, error=error)
            continue
        text = text.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
        if not (content := text.strip()):
            continue
        if first and format != "text":
            format = _format_from_first_line(content, name, format)
        first = False
        if guessed and format == "text" and _RECORD_START.match(content):
            warn(f"Line {number} of {name} looks like JSON, but is read as text, like the first line.")
            guessed = False
        yield Line(number, text) if format == "text" else _parse(number, text)


def _unreadable(text: str) -> str | None:
    if len(text) > MAX_LINE_CHARACTERS:
        return f"The line is over the limit of {MAX_LINE_CHARACTERS:,} characters."
    if (place := max(text.find(_INVALID), text.find("\0"))) >= 0:
        return f"The line has bytes that are not text at column {place + 1}. Save the file as UTF-8."
    return None


def _format_from_first_line(line: str, name: str, format: str) -> str:
    if _DOCUMENT_START.fullmatch(line):
        raise LlmcError(
            f"Cannot read {name}: it is one JSON document over many lines, not JSON Lines. "
            "Put each prompt on a line of its own, as `jq -c '.[]'` does for an array."
        )
    # a damaged first record must not turn the rest into text
    if format == "jsonl" or _RECORD_START.match(line):
        return "jsonl"
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return "text"
    if isinstance(value, str):
        warn(
            f"The first line of {name} is in quotes, so all lines are read as JSON Lines, which drops the quotes. "
            "Give --input-format text to keep them, or --input-format jsonl to confirm."
        )
    return "jsonl" if isinstance(value, str | list | dict) else "text"


def _parse(number: int, text: str) -> Line:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        return Line(number, error=f"The line is not valid JSON at column {error.colno}: {error.msg}.")
    except (ValueError, RecursionError):
        return Line(number, error="The line's JSON is nested too deeply or has too long a number.")
    line = Line(number)
    try:
        if not isinstance(value, dict):
            return replace(line, prompt=_checked(value, "The line", _ANY))
        # Tables exported as JSON Lines have null in the columns that a row does not use.
        fields = [(key.strip().lower(), item) for key, item in value.items() if item is not None]
        line = replace(line, id=dict(fields).get("id"))
        prompt = _prompt_of(fields)
        return replace(line, prompt=prompt, params=_params_of(dict(fields), _kind(prompt) == _CHAT))
    except LlmcError as error:
        return replace(line, error=str(error))


def _prompt_of(fields: list[tuple[str, Any]]) -> Any:
    record, keys = dict(fields), [key for key, _ in fields if key in _PROMPT_KEYS]
    if not keys and "document" in record:
        keys = ["query", "document"] if "query" in record else ["document"]
    elif len(keys) != 1:
        found = some([brief(key, 30) for key in keys or record]) or "none"
        raise LlmcError(f"The record needs exactly one of {', '.join(_PROMPT_KEYS)}, but has {found}.")
    elif "text_pair" in record:
        keys.append("text_pair")
    if len(keys) == 2:
        return tuple(_checked(record[key], f'"{key}"', (_TEXT,)) for key in keys)
    (key,) = keys
    return _checked(record[key], f'"{key}"', _PROMPT_KEYS.get(key, (_TEXT,)))


def _params_of(record: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    params = record.get("params", {})
    if not isinstance(params, dict):
        raise LlmcError(f'"params" must be an object of keywords, not {brief(params)}.')
    params = {key: record[key] for key in CHAT_KEYS if is_chat and key in record} | params
    for key in sorted(record.keys() & _KEYWORDS - params.keys()):  # Python shows each warning once
        warn(f'A record\'s "{key}" is ignored as data. For it to count, write "params": {{"{key}": ...}}.')
    return params


def _checked(value: Any, what: str, kinds: tuple[str, ...]) -> Any:
    if _kind(value) in kinds:
        return value
    message = f"{what} must be {' or '.join(kinds)}, not {brief(value)}."
    if kinds == _ANY and isinstance(value, list) and value and isinstance(value[0], str | list | dict):
        message += ' Give each prompt a line of its own, and a pair as {"text": ..., "text_pair": ...}.'
    raise LlmcError(message)


def _kind(value: object) -> str | None:
    if isinstance(value, str):
        return _TEXT
    if isinstance(value, list) and value:
        if all(type(item) is int for item in value):
            return _IDS
        if all(isinstance(item, dict) and "role" in item for item in value):
            return _CHAT
    return None
