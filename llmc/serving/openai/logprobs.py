"""Log-probabilities in the shapes of chats and of completions."""

from collections.abc import Sequence

from llmc.serving.openai.bodies import Json
from llmc.text.stream import TextStream
from llmc.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity

Entries = Sequence[dict[int, float] | None]


def chat_logprobs(tokenizer: Tokenizer, tokens: Sequence[int], entries: Entries, top: int) -> Json:
    def described(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {
            "token": _name(tokenizer, token),
            "logprob": max(logprob, _LOWEST),
            "bytes": (data and list(data)) or None,
        }

    content = []
    for token, entry in zip(tokens, entries, strict=True):
        assert entry is not None
        likeliest = sorted(entry.items(), key=lambda item: -item[1])[:top]
        others = [described(*item) for item in likeliest]
        content.append(described(token, entry[token]) | {"top_logprobs": others})
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """For one choice, whose tokens come in order. `offset` is where the first of them starts in the text."""

    def __init__(self, tokenizer: Tokenizer | None, before: Sequence[int], offset: int) -> None:
        self._tokenizer, self._offset = tokenizer, offset
        self._text = TextStream(tokenizer, before) if tokenizer else None

    def describe(self, tokens: Sequence[int], entries: Entries) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(self._text.push(token)) if self._text else 0
        named = [self._named(entry) if entry else None for entry in entries]
        own = [entry and max(entry[token], _LOWEST) for token, entry in zip(tokens, entries, strict=True)]
        names = [_name(self._tokenizer, token) for token in tokens]
        return {"tokens": names, "token_logprobs": own, "top_logprobs": named, "text_offset": offsets}

    def _named(self, entry: dict[int, float]) -> dict[str, float]:
        """Of two tokens that read alike, the likelier is listed."""
        named: dict[str, float] = {}
        for token, logprob in sorted(entry.items(), key=lambda item: -item[1]):
            named.setdefault(_name(self._tokenizer, token), max(logprob, _LOWEST))
        return named


def _name(tokenizer: Tokenizer | None, token: int) -> str:
    """Parts of characters are spelt as OpenAI spells them, so that they have different names."""
    if tokenizer is None or not (text := tokenizer.token_text(token)):
        return f"token_id:{token}"
    data = tokenizer.token_bytes(token)
    if data is None or data == text.encode():
        return text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
