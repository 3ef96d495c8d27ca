"""Stored JSON records: their checksum, and reading one into a dataclass with every value held to its annotation."""

import hashlib
import json
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints, is_typeddict

from llmc.base.errors import brief

T = TypeVar("T")


def checksum(content: dict[str, Any]) -> str:
    """Of every key but `checksum` itself. Engines and goldens store it, so it never changes."""
    sealed = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(sealed, sort_keys=True).encode()).hexdigest()


def from_json(kind: type[T], value: object) -> T:
    """Raises TypeError, naming the field."""
    result: T = _read(kind, value, "the file")
    return result


def _read(kind: Any, value: Any, name: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:  # only `X | None` is used
        return None if value is None else _read(parts[0], value, name)
    if origin is list and isinstance(value, list):
        return [_read(parts[0], item, name) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _read(parts[1], item, name) for key, item in value.items()}
    if isinstance(value, dict) and any((is_dataclass(kind), is_typeddict(kind))):
        hints = get_type_hints(kind)
        if unknown := value.keys() - hints.keys():
            raise TypeError(f"{brief(min(unknown))} is not one of its fields")
        if is_typeddict(kind) and (missing := hints.keys() - value.keys()):
            raise TypeError(f"`{name}` lacks `{min(missing)}`")
        return kind(**{key: _read(hints[key], item, key) for key, item in value.items()})
    if kind is Any or type(value) is kind:
        return value
    raise TypeError(f"`{name}` cannot be {brief(value)}")
