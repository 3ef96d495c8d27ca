"""Writes what a request asks of its answer as one grammar for llguidance."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llmc.base.errors import brief
from llmc.base.files import parse_json
from llmc.text.options import TextOptions, Tool, refusal
from llmc.text.styles import CallForm
from llmc.text.tokenizer import Tokenizer

_ANYTHING = r"/(?s:.*)/"
# JSON is spaced as json.dumps does it: given free white space, a small model writes nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_EXACT = {"lenient": False, "coerce_one_of": False}


def grammar_source(
    tokenizer: Tokenizer,
    options: TextOptions,
    tools: Sequence[Tool],
    form: CallForm | None,
    reasoning_end: str,
) -> str:
    """Calls to `tools` are written in `form`. `reasoning_end` closes reasoning that the prompt opened."""
    writer = _Writer(tokenizer)
    choices = []
    if options.constraint and not options.must_call:
        choices.append(writer.include(_answer_grammar(options)))
    if tools and form:
        is_free = not (options.constraint or options.must_call)
        is_named = options.must_call and options.tool_choice != "required"
        choices.append(writer.calls(tools, form, options.parallel_tool_calls and not is_named, is_free))
    start = f"({' | '.join(choices)})"
    if reasoning_end:
        start = rf"{writer.text_through(reasoning_end)} /\n{{0,2}}/ {start}"
    main = {"name": "main", "lark_grammar": "\n".join([f"start: {start}", *writer.rules])}
    return json.dumps({"grammars": [main, *writer.included]})


class _Writer:
    def __init__(self, tokenizer: Tokenizer):
        self._tokenizer = tokenizer
        self.rules: list[str] = []
        self.included: list[dict[str, Any]] = []

    def include(self, grammar: dict[str, Any]) -> str:
        name = f"part_{len(self.included)}"
        self.included.append(grammar | {"name": name})
        return f"@{name}"

    def calls(self, tools: Sequence[Tool], form: CallForm, parallel: bool, is_free: bool) -> str:
        """With `is_free`, any text may come before the calls, or in their place."""
        each = []
        for tool in tools:
            name = json.dumps(tool.name, ensure_ascii=False)[1:-1]
            schema = _arguments_schema(tool) if tool.strict or not is_free else {"type": "object"}
            start = self._literal(form.before + name + form.between)
            each.append(f"{start} {self.include(_schema_grammar(schema))}")
        self.rules.append(f"call: ({' | '.join(each)}) {self._literal(form.after)}")
        more = f"({self._literal(form.separator)} call)*" if parallel and form.separator else ""
        calls = f"call {more} {self._literal(form.closing)}"
        if not is_free:
            return f"{self._literal(form.trigger)} {calls}"
        if not form.trigger:  # an answer that starts as a call does is one
            self.rules.append(rf'PROSE: {_ANYTHING} & ~/\s*\{{\s*"(name|type)"(?s:.*)/')
            return f"PROSE | {calls}"
        return f"{self.text_through(form.trigger)} {calls} | {self._text_without(form.trigger)}"

    def text_through(self, mark: str) -> str:
        """Any text, up to and with the first `mark`."""
        first, *rest = self._tokenizer.split_special(mark)
        if rest and not first:
            return f"{self._text_without(mark)} {self._literal(mark)}"
        name = f"through_{len(self.rules)}"
        self.rules.append(f"{name}[lazy]: {_ANYTHING} {json.dumps(first)}")
        return f"{name} {self._literal(''.join(rest))}"

    def _text_without(self, mark: str) -> str:
        """A special token's name that is spelled out in other tokens would be read as the mark, too."""
        start = next(part for part in self._tokenizer.split_special(mark) if part)
        escaped = re.sub(r"\W", lambda found: rf"\x{{{ord(found[0]):x}}}", start)
        name = f"TEXT_{len(self.rules)}"
        self.rules.append(f"{name}: {_ANYTHING} & ~/(?s:.*){escaped}(?s:.*)/")
        return name

    def _literal(self, text: str) -> str:
        parts = self._tokenizer.split_special(text)
        parts[::2] = [part and json.dumps(part, ensure_ascii=False) for part in parts[::2]]
        parts[1::2] = [f"<[{self._tokenizer.special_ids[name]}]>" for name in parts[1::2]]
        return " ".join(filter(None, parts))


def _answer_grammar(options: TextOptions) -> dict[str, Any]:
    from llguidance import gbnf_to_lark, regex_to_lark

    if options.json_schema is not None:
        given = options.json_schema
        schema = parse_json(given, "`json_schema`") if isinstance(given, str) else given
        if not isinstance(schema, dict):
            raise refusal("json_schema", f"must be a JSON object, not {brief(schema)}.")
        return _schema_grammar(schema)
    if options.regex is not None:
        pattern = regex_to_lark(options.regex, "dw")
        return {"lark_grammar": f"start: /{pattern}/" if pattern else 'start: ""'}
    if options.choices is not None:
        choices = (json.dumps(choice, ensure_ascii=False) for choice in options.choices)
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(choices)}"}
    try:
        return {"lark_grammar": gbnf_to_lark.any_to_lark(str(options.grammar))}
    except Exception as error:  # the converter has no error type of its own
        raise refusal("grammar", f"is neither Lark nor GBNF: {str(error)[:200]}") from None


def _schema_grammar(schema: dict[str, Any]) -> dict[str, Any]:
    own = schema.get("x-guidance")
    settings = _SPACING | (own if isinstance(own, dict) else {}) | _EXACT
    return {"json_schema": schema | {"x-guidance": settings}}


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    """An object, with no property that the tool does not list, unless it says that it takes others."""
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (isinstance(listed, dict) and isinstance(required, list)):
        return schema
    is_simple = schema.keys().isdisjoint(("allOf", "anyOf", "oneOf", "$ref"))
    if is_simple and all(str(name) in listed for name in required):
        schema.setdefault("additionalProperties", False)
    return schema
