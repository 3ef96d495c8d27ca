"""The text side of a generation request: the grammar that its tokens follow, and what they are read as."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from llmc.base.errors import LlmcError
from llmc.text.grammar import Grammars, Matcher
from llmc.text.grammar_source import grammar_source
from llmc.text.options import TextOptions, refusal
from llmc.text.prompts import Prompt, PromptReader
from llmc.text.response_parser import ResponseParser
from llmc.text.stream import TextStream
from llmc.text.styles import Style


@dataclass(frozen=True)
class AnswerPart:
    text: str
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class AnswerText:
    """One sample's tokens, read as they come."""

    def __init__(self, stream: TextStream, parser: ResponseParser | None, seed: Callable[[], str]):
        self._stream, self._parser, self._seed = stream, parser, seed
        self._pieces: list[str] = []
        self._calls = 0

    @property
    def stopped(self) -> bool:
        return self._stream.stopped

    def push(self, token: int, may_stop: bool = True) -> None:
        self._add(self._stream.push(token, may_stop))

    def finish(self) -> None:
        self._add(self._stream.finish())
        if self._parser:
            self._parser.finish()

    def take(self) -> AnswerPart:
        """What is new since the last call."""
        if self._parser is None:
            text, self._pieces = "".join(self._pieces), []
            return AnswerPart(text)
        text, reasoning, functions = self._parser.take()
        return AnswerPart(text, reasoning or None, [*map(self._call, functions)] or None)

    def _add(self, text: str) -> None:
        if self._parser is None:
            self._pieces.append(text)
            return
        for index, part in enumerate(self._stream.split(text)):
            if part:
                self._parser.feed(part, is_special=index % 2 == 1)

    def _call(self, function: dict[str, Any]) -> dict[str, Any]:
        """The same answer gets the same ids. Mistral's templates want nine letters or digits."""
        self._calls += 1
        digest = hashlib.sha256(json.dumps([self._seed(), self._calls, function]).encode())
        return {"id": digest.hexdigest()[:9], "type": "function", "function": function}


class Answers:
    """Checks and compiles once for all samples of a request. `ends` are the tokens that end a sample."""

    def __init__(
        self,
        reader: PromptReader,
        prompt: Prompt,
        options: TextOptions,
        stop: Sequence[str],
        ends: Iterable[int],
    ):
        self._prompt, self._options, self._stop = prompt, options, stop
        self._tools = options.callable_tools()
        self._tokenizer = reader.need_tokenizer("`stop` strings") if stop else reader.tokenizer
        self._style: Style | None = None
        self._start: Matcher | None = None
        self._prefix = ""
        is_strict = any(tool.strict for tool in self._tools)
        limits_calls = self._tools and (is_strict or not options.parallel_tool_calls)
        self.constrained = bool(options.constraint or options.must_call or limits_calls)
        if prompt.is_chat and (options.tools or options.parse_response):
            self._choose_style(_Model.of(reader).style)
        if self.constrained:
            self._start = self._compile(reader, ends)

    def text(self, index: int) -> AnswerText | None:
        if self._tokenizer is None:
            return None
        prompt, parser = self._prompt, self._parser()
        # A chat's answer starts afresh; any other text continues its prompt's.
        continues = not prompt.is_chat or self._options.continue_final_message
        context = prompt.tokens if continues and prompt.embeds is None else []
        stream = TextStream(self._tokenizer, context, self._stop, bool(parser), verbatim=self.constrained)
        return AnswerText(stream, parser, lambda: f"{index} {prompt.chat_text}")

    def matcher(self) -> Matcher | None:
        return self._start.copy() if self._start else None

    def _choose_style(self, style: Style) -> None:
        options = self._options
        if not self._tools:
            style = style.without_calls
        elif options.must_call or options.constraint:
            style = style.enforceable
        self._style = style
        self._prefix = style.prefix(self._prompt.chat_text, options.continue_final_message)
        has_marks = any(field.open for field in style.fields)
        if not self._tools and (not has_marks or (options.constraint and not self._reasoning_end())):
            self._style = None  # all is text, and stays as it was written

    def _parser(self) -> ResponseParser | None:
        if self._style is None:
            return None
        continues, verbatim = self._options.continue_final_message, self._options.constraint is not None
        return ResponseParser(self._style.fields, self._tools, self._prefix, continues, verbatim)

    def _reasoning_end(self) -> str:
        """What closes the reasoning, if the prompt left it open."""
        parser = self._parser()
        field = parser and parser.field
        if not field or field.role != "reasoning":
            return ""
        if not (field.close and field.close.literals):
            raise LlmcError(
                "The prompt opens the model's reasoning, whose end no grammar can find. "
                "Turn it off through `chat_template_kwargs`."
            )
        return field.close.literals[0]

    def _compile(self, reader: PromptReader, ends: Iterable[int]) -> Matcher:
        options = self._options
        name = "tools" if options.must_call else options.constraint or "tools"
        tokenizer = reader.need_tokenizer(f"`{name}`")
        form = self._style.form if self._style else None
        if self._tools and form is None:
            raise refusal(
                "tools",
                "cannot be `strict`, nor limited to one call, where this model may also answer in text: "
                'it does not write its calls as JSON. Set `tool_choice` to "required".',
            )
        source = grammar_source(tokenizer, options, self._tools, form, self._reasoning_end())
        known = frozenset(int(token) for token in ends if token < reader.manifest.vocab_size)
        return _Model.of(reader).grammars.start(source, known, name)


class _Model:
    """What is worked out once for an engine, when a request first needs it."""

    def __init__(self, reader: PromptReader):
        self._tokenizer = reader.need_tokenizer("text")
        self.grammars = Grammars(self._tokenizer, reader.manifest.vocab_size)

    @staticmethod
    def of(reader: PromptReader) -> "_Model":
        return _MODELS.get(reader) or _MODELS.setdefault(reader, _Model(reader))

    @cached_property
    def style(self) -> Style:
        return Style.of(self._tokenizer)


_MODELS: WeakKeyDictionary[PromptReader, _Model] = WeakKeyDictionary()
