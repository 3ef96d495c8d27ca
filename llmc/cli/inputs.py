"""Prompts from `--input`: plain text or JSON Lines, from a file or standard input."""

import json
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import Any, cast

from llmc.base.errors import LlmcError, brief, some, warn
from llmc.cli.lines import INVALID, read_lines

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
_RECORD_START = re.compile(rf'\[?\s*\{{\s*"({"|".join(_PROMPT_KEYS)}|id|role)"\s*:', re.IGNORECASE)
# The first line of an indented document, or of an array that has an item a line.
_DOCUMENT_START = re.compile(r'[\[{\s]+|\{\s*"[^"]*"\s*:\s*[\[{]|\[\s*\{.*\},')


@dataclass(frozen=True)
class Line:
    """Holds a prompt or an error, never both."""

    number: int
    prompt: str | list[int] | list[dict] | None = None
    error: str | None = None
    id: object = None


def read_prompts(path: str, format: str = "auto") -> Iterator[Line]:
    """A Line for each non-blank line of the file, as it arrives. "-" is standard input."""
    if format not in FORMATS:
        raise LlmcError(f"The input format must be one of {', '.join(FORMATS)}, not {brief(format)}.")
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
    return _open(path, format)


def _cannot_read(name: str, cause: str | None) -> LlmcError:
    return LlmcError(f"Cannot read {name}: {cause}. Give a text or JSON Lines file.")


def _open(path: str, format: str) -> Iterator[Line]:
    name = "standard input" if path == "-" else path
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as stream:
            yield from _read(cast(BufferedIOBase, stream), name, format)
    except OSError as error:
        raise _cannot_read(name, error.strerror) from None


def _read(stream: BufferedIOBase, name: str, format: str) -> Iterator[Line]:
    first, guessed = True, format == "auto"
    for number, text in enumerate(read_lines(stream, MAX_LINE_CHARACTERS), 1):
        if error := _unreadable(text):
            yield Line(number, error=error)
            continue
        text = text.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
        if not (content := text.strip()):
            continue
        if first and format != "text":
            if _DOCUMENT_START.fullmatch(content):
                raise LlmcError(
                    f"Cannot read {name}: it is one JSON document over many lines, not JSON Lines. "
                    "Put each prompt on a line of its own, as `jq -c '.[]'` does for an array."
                )
            format = "jsonl" if format == "jsonl" or _is_json(content) else "text"
        first = False
        if guessed and format == "text" and _RECORD_START.match(content):
            warn(f"Line {number} of {name} looks like JSON, but is read as text, like the first line.")
            guessed = False
        yield Line(number, text) if format == "text" else _parse(number, text)


def _unreadable(text: str) -> str | None:
    if len(text) > MAX_LINE_CHARACTERS:
        return f"The line is over the limit of {MAX_LINE_CHARACTERS:,} characters."
    if (place := max(text.find(INVALID), text.find("\0"))) >= 0:
        return f"The line has bytes that are not text at column {place + 1}. Save the file as UTF-8."
    return None


def _is_json(text: str) -> bool:
    try:
        return isinstance(json.loads(text), str | list | dict)
    except (ValueError, RecursionError):
        return bool(_RECORD_START.match(text))  # a damaged first record must not turn the rest into text


def _parse(number: int, text: str) -> Line:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        return Line(number, error=f"The line is not valid JSON at column {error.colno}: {error.msg}.")
    except (ValueError, RecursionError):
        return Line(number, error="The line's JSON is nested too deeply or has too long a number.")
    if not isinstance(value, dict):
        return _prompt(number, value, "The line", _ANY)
    # Tables exported as JSON Lines have null in the columns that a row does not use.
    fields = [(key.strip().lower(), item) for key, item in value.items() if item is not None]
    record_id = dict(fields).get("id")
    prompts = [(key, item) for key, item in fields if key in _PROMPT_KEYS]
    if len(prompts) != 1:
        found = some([brief(key, 30) for key, _ in prompts or fields]) or "none"
        problem = f"The record needs exactly one of {', '.join(_PROMPT_KEYS)}, but has {found}."
        return Line(number, error=problem, id=record_id)
    key, item = prompts[0]
    return _prompt(number, item, f'"{key}"', _PROMPT_KEYS[key], record_id)


def _prompt(number: int, value: Any, what: str, kinds: tuple[str, ...], record_id: object = None) -> Line:
    if _kind(value) in kinds:
        return Line(number, value, id=record_id)
    several = isinstance(value, list) and value and isinstance(value[0], str | list | dict)
    hint = " Give each prompt a line of its own." if several and kinds == _ANY else ""
    return Line(number, error=f"{what} must be {' or '.join(kinds)}, not {brief(value)}.{hint}", id=record_id)


def _kind(value: object) -> str | None:
    if isinstance(value, str):
        return _TEXT
    if isinstance(value, list) and value:
        if all(type(item) is int for item in value):
            return _IDS
        if all(isinstance(item, dict) and "role" in item for item in value):
            return _CHAT
    return None
