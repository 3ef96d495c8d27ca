"""Generated tokens as pieces of text, with whole characters and without stop strings."""

import codecs
from collections.abc import Sequence

from llmc.base.errors import LlmcError
from llmc.text.tokenizer import Tokenizer

_PROMPT_TAIL = 16


class TextStream:
    """The text that new tokens add to a prompt. The cost of a token does not grow with the text."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()):
        self.stopped = False
        self._tokenizer = tokenizer
        self._stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if "" in self._stops:
            raise LlmcError("A stop string is empty, so it would match at once. Leave it out.")
        self._held = ""  # may yet become a stop string
        self._unfinished = b""  # may yet become a character
        self._at_start = len(prompt_ids) <= _PROMPT_TAIL
        for token_id in prompt_ids[-_PROMPT_TAIL:]:
            self._characters(token_id)

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The new text that is safe to emit. Without `may_stop`, stop strings that end here do not count."""
        if self.stopped:
            return ""
        text = self._characters(token_id)
        return self._release(text, may_stop) if text and self._stops else text

    def finish(self) -> str:
        """Whatever was held back, now that no token follows."""
        if self.stopped:
            return ""
        text = self._release(self._unfinished.decode(errors="replace"), may_stop=True) + self._held
        self._held, self._unfinished = "", b""
        return text

    def _characters(self, token_id: int) -> str:
        data = self._tokenizer.token_bytes(token_id, self._at_start)
        if data is None:
            return ""
        self._at_start = False
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def _release(self, new: str, may_stop: bool) -> str:
        text = self._held + new
        if may_stop:
            # Only matches that end in the new text: earlier ones were let pass.
            starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
            if found := [start for start in starts if start >= 0]:
                self.stopped, self._held = True, ""
                return text[: min(found)]
        safe = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that could grow into `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
