"""The value of a region of an answer, by the `content` and `transform` of its response template's field."""

import ast
import json
from collections.abc import Callable, Mapping
from typing import Any

import regex

PATTERN_SECONDS = 1.0  # a checkpoint's pattern may backtrack without end
_PLACEHOLDER = regex.compile(r"\{(\w+(?:\.\w+)*)\}")
_JSON_STRING = r'"(?:[^"\\]|\\.)*+"'
_WHOLE_STRINGS = regex.compile(rf'(?:[^"]++|{_JSON_STRING})*+', regex.DOTALL)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_SCHEMA_TYPES = {
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "object": (dict,),
    "array": (list,),
}

Options = Mapping[str, Any]


def ends_in_string(json_text: str) -> bool:
    return not _WHOLE_STRINGS.fullmatch(json_text)


def transformed(shape: Any, names: Mapping[str, Any]) -> Any:
    """`shape`, with each string like "{content.name}" replaced by what it names."""
    if isinstance(shape, dict):
        return {key: transformed(item, names) for key, item in shape.items()}
    if isinstance(shape, list):
        return [transformed(item, names) for item in shape]
    if not (isinstance(shape, str) and (found := _PLACEHOLDER.fullmatch(shape))):
        return shape
    value: Any = names
    for key in found[1].split("."):
        value = value[key]
    return value


def typed(value: Any, schema: Any, was_typed: bool) -> Any:
    """An argument that was written as text, as the type that its schema asks for."""
    kinds = _types_of(schema)
    if isinstance(value, list) and "array" not in kinds:
        return [typed(item, schema, was_typed) for item in value]
    if not isinstance(value, str) or (was_typed and "string" in kinds):
        return value
    try:
        read = json.loads({"True": "true", "False": "false", "None": "null"}.get(value.strip(), value))
        json.dumps(read, allow_nan=False)
    except ValueError:
        return value
    if isinstance(read, float) and read.is_integer() and "number" not in kinds:
        read = int(read)
    return read if any(type(read) in _SCHEMA_TYPES.get(kind, ()) for kind in kinds) else value


def _types_of(schema: Any) -> list[str]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type", [])
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    kinds = [own] if isinstance(own, str) else list(own)
    kinds += [kind for choice in choices for kind in _types_of(choice)]
    return [*kinds, "null"] if schema.get("nullable") else kinds


def _text(text: str, options: Options) -> str:
    return text.strip() if options.get("strip", True) else text


def _json(text: str, options: Options) -> Any:
    """Some models leave keys bare, and put strings between marks of their own."""
    quoted = [
        f"{regex.escape(a)}(?P<raw>.*?){regex.escape(b)}" for a, b in options.get("string_delims", ())
    ]
    bare = [r"(?<=[{,]\s*)(?P<raw>\w+)(?=\s*:)"] if options.get("unquoted_keys") else []

    def as_json(found: Any) -> str:
        return found[0] if found["raw"] is None else json.dumps(found["raw"])

    plain = text
    if quoted or bare:
        plain = regex.sub("|".join([*quoted, _JSON_STRING, *bare]), as_json, text, flags=regex.DOTALL)
    try:
        return json.loads(plain)
    except ValueError:
        if options.get("allow_non_json"):
            return _text(text, options)
        raise


def _json_sequence(text: str, options: Options) -> list[Any]:
    """Llama 3 puts a semicolon between its calls."""
    values, rest = [], text.strip()
    while rest:
        value, end = json.JSONDecoder().raw_decode(rest)
        values.append(value)
        rest = rest[end:].lstrip("; \n")
    return values


def _inner(text: str, reader: Options | None) -> Any:
    return text if reader is None else READERS[reader.get("name", "text")](text, reader.get("args", {}))


def _tags(text: str, options: Options) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    for tag in regex.finditer(options["tag_pattern"], text, regex.DOTALL, timeout=PATTERN_SECONDS):
        reader = options.get("value_parser")
        if chosen := options.get("value_parser_by"):
            reader = chosen["parsers"].get(tag[chosen["group"]], reader)
        found.setdefault(tag["key"], []).append(_inner(tag.groupdict().get("value", ""), reader))
    merges = options.get("merge_duplicates")
    return {key: values if merges and len(values) > 1 else values[-1] for key, values in found.items()}


def _lines(text: str, options: Options) -> dict[str, Any]:
    values, reader = {}, options.get("value_parser")
    for line in text.split(options.get("line_sep", "\n")):
        key, found, value = line.partition(options.get("kv_sep", ":"))
        if found:
            values[_text(key, options)] = _inner(_text(value, options), reader)
    return values


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_JSON_WORDS[node.id])


def _python_calls(text: str, options: Options) -> list[dict[str, Any]]:
    """As in `[find(city="Oslo")]`. The text is parsed, and never run."""
    body: Any = ast.parse(text.strip(), mode="eval").body
    calls = []
    for item in body.elts:
        call: Any = item.right if isinstance(item, ast.BinOp) else item  # a name's hyphen reads as a minus
        if call.args:
            raise ValueError("A call has an argument without a name.")
        arguments = {word.arg: ast.literal_eval(_JsonWords().visit(word.value)) for word in call.keywords}
        name = ast.unparse(item).partition("(")[0].replace(" - ", "-")
        calls.append({"name": name, "arguments": arguments})
    return calls


READERS: dict[str, Callable[[str, Options], Any]] = {
    "text": _text,
    "int": lambda text, _: int(text),
    "float": lambda text, _: float(text),
    "bool": lambda text, _: text.strip().lower() in ("true", "1"),
    "json": _json,
    "json-sequence": _json_sequence,
    "xml-inline": _tags,
    "kv-lines": _lines,
    "python-call-list": _python_calls,
}
