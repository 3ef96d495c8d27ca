"""Sorts an answer into text, reasoning and tool calls as it arrives, however it is split into pieces."""

from collections.abc import Sequence
from typing import Any

from llmc.base.errors import LlmcError
from llmc.text.options import Tool
from llmc.text.response_template import Field, Mark
from llmc.text.response_values import ends_in_string


class _Trimmed:
    """Text on its way out, without the white space at the ends of the whole."""

    def __init__(self) -> None:
        self.begun = False
        self._ready = self._space = ""

    def add(self, text: str, trims: bool) -> None:
        if trims and not self.begun:
            text = text.lstrip()
        self.begun |= bool(text)
        text = self._space + text
        kept = len(text.rstrip()) if trims else len(text)
        self._ready, self._space = self._ready + text[:kept], text[kept:]

    def take(self) -> str:
        ready, self._ready = self._ready, ""
        return ready


class ResponseParser:
    """A region of calls that cannot be read, such as one that was cut short, stays in the text.

    `prefix` is what the prompt already holds of the assistant's turn. Where a grammar wrote the text
    (`verbatim`), no reasoning opens in it.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        tools: Sequence[Tool],
        prefix: str = "",
        continues: bool = False,
        verbatim: bool = False,
    ):
        self._fields, self._tools, self._verbatim = fields, tools, False
        self._outside = next((field for field in fields if field.open is None), None)
        self.field = self._outside
        self._hidden: list[range] = []  # special tokens that have not been passed yet
        self._read = 0  # all before it has been sorted
        self._opening: Any = None
        self._body = ""
        self._empty_mark_at = -1
        self._outputs = {"text": _Trimmed(), "reasoning": _Trimmed()}
        self._calls: list[dict[str, Any]] = []
        self._given = len(prefix)
        self._text = prefix
        self._sort(settled=len(prefix))
        self._calls.clear()
        self._verbatim = verbatim
        if continues and self.field and self.field.role in self._outputs:
            self._outputs[self.field.role].begun = True

    def feed(self, text: str, is_special: bool = False) -> None:
        """A special token's name may be part of a mark, but never of the text."""
        if is_special:
            self._hidden.append(range(len(self._text), len(self._text) + len(text)))
        self._text += text
        self._sort(settled=0)

    def finish(self) -> None:
        self._sort(settled=len(self._text))
        self._pass(len(self._text))
        self._close(None)

    def take(self) -> tuple[str, str, list[dict[str, Any]]]:
        """The text, reasoning and calls that are new."""
        calls, self._calls = self._calls, []
        return self._outputs["text"].take(), self._outputs["reasoning"].take(), calls

    def _sort(self, settled: int) -> None:
        """A mark that is whole before `settled` counts, though more text might lengthen it."""
        try:
            while self._advance(settled):
                pass
        except TimeoutError:
            raise LlmcError("A pattern of the model's response_template took too long.") from None

    def _advance(self, settled: int) -> bool:
        """Pass the next mark, if it is certain, and else all the text that is."""
        text, watched = self._text, self._watched()
        undecided = min((mark.undecided_from(text, self._read) for mark, _ in watched), default=len(text))
        matches = [(found, field) for mark, field in watched if (found := self._find(mark))]
        if matches:
            found, field = min(matches, key=lambda match: (match[0].start(), -match[0].end()))
            at_edge = found.end() >= len(text) - text.endswith("\n")  # where `$` would match for now
            if found.end() <= settled > 0 or (found.start() < undecided and not at_edge):
                self._cross(found, field)
                return True
            undecided = min(undecided, found.start())
        self._pass(undecided)
        return False

    def _watched(self) -> list[tuple[Mark, Field | None]]:
        """Each mark that may come next, with the field that it opens."""
        marks: list[tuple[Mark, Field | None]] = []
        if self.field is self._outside:
            fields = (field for field in self._fields if not (self._verbatim and field.role == "reasoning"))
            marks += [(field.open, field) for field in fields if field.open]
        if self.field and self.field.close:
            marks.append((self.field.close, None))
        return marks

    def _find(self, mark: Mark) -> Any:
        found = mark.find(self._text, self._read)
        if found and found.end() == self._empty_mark_at:  # it would match here for ever
            return mark.find(self._text, found.end() + 1) if found.end() < len(self._text) else None
        return found

    def _cross(self, found: Any, opened: Field | None) -> None:
        self._pass(found.start())
        if not found[0]:
            self._empty_mark_at = found.end()
        field = self.field
        is_json = field and field.role == "calls" and field.reader == "json" and not field.options
        if is_json and not opened and ends_in_string(self._body):  # an argument quotes the mark
            self._pass(found.end())
            return
        self._read = found.end()
        self._close(None if opened else found)
        if opened:
            self.field, self._opening = opened, found
            output = self._outputs.get(str(opened.role))
            if output and output.begun:
                output.add(opened.spec.get("join") or "", trims=True)

    def _pass(self, stop: int) -> None:
        if self.field and self.field.role == "calls":
            self._body += self._text[self._read : stop]
        elif self.field and self.field.role and stop > self._read:
            trims = self.field.options.get("strip", True)
            self._outputs[self.field.role].add(self._visible(self._read, stop), trims)
        self._read = max(self._read, stop)

    def _close(self, closing: Any) -> None:
        if self.field and self.field.role == "calls":
            groups = [found.groupdict() for found in (self._opening, closing) if found]
            captures = {name: text for group in groups for name, text in group.items() if text is not None}
            if calls := self.field.calls(self._body, captures, self._tools):
                self._calls += calls
            else:
                start = self._opening.start() if self._opening else self._read - len(self._body)
                self._outputs["text"].add(self._visible(start, self._read), trims=True)
        self.field, self._opening, self._body = self._outside, None, ""

    def _visible(self, start: int, stop: int) -> str:
        """The text between two places, less the prompt's part of it and the special tokens."""
        start, parts = max(start, self._given), []
        self._hidden = [span for span in self._hidden if span.stop > start]
        for span in (span for span in self._hidden if span.start < stop):
            parts.append(self._text[start : span.start])
            start = span.stop
        return "".join(parts) + self._text[start:stop]
