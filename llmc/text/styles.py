"""How families of models write tool calls and reasoning, and which of these a tokenizer's model does."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llmc.text.options import Tool
from llmc.text.response_parser import ResponseParser
from llmc.text.response_template import Field, Mark, read_template
from llmc.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class CallForm:
    """For a grammar to write: `trigger` `before` NAME `between` ARGUMENTS `after`.

    Further calls follow a `separator` in the place of the trigger, and `closing` follows the last.
    """

    trigger: str
    before: str
    between: str
    after: str
    separator: str | None  # None where a turn holds one call
    closing: str = ""


@dataclass(frozen=True)
class _Family:
    signs: tuple[str, ...]  # all in its chat template, or among its added tokens
    calls: dict[str, Any]  # the `tool_calls` field of a response template
    form: CallForm | None

    def shows_in(self, text: str) -> bool:
        return all(sign in text for sign in self.signs)


_JSON = {"content": "json"}
_NAMED = {"transform": {"name": "{name}", "arguments": "{content}"}}
_HERMES = _Family(
    ("<tool_call>",),
    {"open": "<tool_call>", "close": "</tool_call>", **_JSON},
    CallForm("<tool_call>", '\n{"name": "', '", "arguments": ', "}\n</tool_call>", "\n<tool_call>"),
)
FAMILIES = {
    "qwen-xml": _Family(
        ("<tool_call>", "<function=", "<parameter="),
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            },
            **_NAMED,
        },
        None,
    ),
    "hermes": _HERMES,
    "mistral-args": _Family(
        ("[TOOL_CALLS]", "[ARGS]"),
        {
            "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\[\s]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            **_JSON,
            **_NAMED,
        },
        CallForm("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]"),
    ),
    "mistral": _Family(
        ("[TOOL_CALLS]",),
        {"open": "[TOOL_CALLS]", **_JSON},
        CallForm("[TOOL_CALLS] [", '{"name": "', '", "arguments": ', "}", ", ", "]"),
    ),
    "granite": _Family(
        ("<|tool_call|>",),
        {"open": "<|tool_call|>", "close": "<|/tool_call|>", **_JSON},  # only Phi-4-mini closes it
        CallForm("<|tool_call|>[", '{"name": "', '", "arguments": ', "}", ", ", "]"),
    ),
    "internlm2": _Family(
        ("<|action_start|>", "<|plugin|>"),
        {"open_pattern": r"<\|action_start\|>\s*<\|plugin\|>", "close": "<|action_end|>", **_JSON},
        CallForm(
            "<|action_start|><|plugin|>", '\n{"name": "', '", "parameters": ', "}<|action_end|>", None
        ),
    ),
    "llama3": _Family(
        ("<|start_header_id|>",),
        {"open_pattern": r'<\|python_tag\|>|\A\s*(?=\{\s*"(?:name|type)")', "content": "json-sequence"},
        CallForm("", '{"name": "', '", "parameters": ', "}", None),
    ),
}
_REASONING_MARKS = {"<think>": "</think>", "[THINK]": "[/THINK]"}


@dataclass(frozen=True, eq=False)
class Style:
    """How to read one model's answers."""

    fields: list[Field]
    anchor: Mark | None  # what starts the assistant's turn

    @staticmethod
    def of(tokenizer: Tokenizer) -> "Style":
        """The checkpoint's own response template, else a family's. Hermes' is the best known."""
        if own := tokenizer.settings.response_template:
            return Style(*read_template(own))
        templates = "".join(tokenizer.chat.sources.values())
        evidence = [templates, "".join(tokenizer.added_ids)]
        families = (one for text in evidence for one in FAMILIES.values() if one.shows_in(text))
        fields = {"content": {}, "tool_calls": next(families, _HERMES).calls}
        if opening := next((mark for text in evidence for mark in _REASONING_MARKS if mark in text), None):
            fields["reasoning"] = {"open": opening, "close": _REASONING_MARKS[opening]}
        return Style(*read_template({"fields": fields}))

    @cached_property
    def form(self) -> CallForm | None:
        """A form in which a grammar can write calls that these fields read."""
        forms = (family.form for family in FAMILIES.values() if family.form)
        return next((form for form in forms if self._reads(form)), None)

    @cached_property
    def without_calls(self) -> "Style":
        return replace(self, fields=[field for field in self.fields if field.role != "calls"])

    @cached_property
    def enforceable(self) -> "Style":
        """This style, or where no grammar can write its calls, the same with Hermes' calls."""
        if self.form:
            return self
        hermes, _ = read_template({"fields": {"tool_calls": _HERMES.calls}})
        return replace(self, fields=self.without_calls.fields + hermes)

    def prefix(self, prompt: str, continues: bool) -> str:
        """What a prompt holds of the assistant's turn, such as the start of its reasoning."""
        if self.anchor:
            found = self.anchor.find_all(prompt)
            return prompt[found[-1].end() :] if found else ""
        for field in self.fields:
            found = field.open.find_all(prompt) if field.open and field.role == "reasoning" else []
            if found and (continues or not prompt[found[-1].end() :].strip()):
                return prompt[found[-1].start() :]
        return ""

    def _reads(self, form: CallForm) -> bool:
        parser = ResponseParser(self.fields, [Tool("f", None, False)])
        parser.feed(f'{form.trigger}{form.before}f{form.between}{{"a": 1}}{form.after}{form.closing}')
        parser.finish()
        return parser.take() == ("", "", [{"name": "f", "arguments": {"a": 1}}])
