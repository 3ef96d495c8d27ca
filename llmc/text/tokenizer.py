"""An engine's tokenizer: text and chats to token ids, and token ids back to text."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from llmc.base.errors import LlmcError
from llmc.base.files import read_json
from llmc.text.chat import ChatTemplate
from llmc.text.vocabulary import JsonVocabulary, SentencePieceVocabulary, Vocabulary, spell

SETTINGS_FILE = "tokenizer_settings.json"
JSON_FILE = "tokenizer.json"
SENTENCEPIECE_FILE = "tokenizer.model"


class Tokenizer:
    """Safe to share between threads.

    Text is the UTF-8 reading of its tokens' bytes. A later token thus never changes earlier text, and a
    stream joins to exactly what `decode` gives.
    """

    def __init__(self, vocabulary: Vocabulary, special_tokens: dict[str, str], chat_template: str | None):
        self._vocabulary = vocabulary
        self._chat = ChatTemplate(chat_template, special_tokens)
        self._spellings: dict[int, bytes] = {}

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, between the special tokens that the model expects round a prompt."""
        return self._vocabulary.encode(_checked(text), add_special_tokens=True)

    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` puts before a text, and after it."""
        specials, framed = self.encode(""), self.encode("a")
        count = next((i for i, token in enumerate(specials) if framed[i] != token), len(specials))
        return specials[:count], specials[count:]

    def render_chat(self, messages: Sequence[Any], add_generation_prompt: bool = True) -> str:
        return self._chat.render(messages, add_generation_prompt)

    def encode_chat(self, messages: Sequence[Any], add_generation_prompt: bool = True) -> list[int]:
        text = self.render_chat(messages, add_generation_prompt)
        return self._vocabulary.encode(_checked(text), add_special_tokens=False)  # the template wrote them

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Special and unknown ids give none, and invalid bytes give U+FFFD."""
        parts: list[bytes] = []
        for token_id in ids:
            if (part := self.token_bytes(token_id, first=not parts)) is not None:
                parts.append(part)
        return b"".join(parts).decode(errors="replace")

    def token_text(self, token_id: int) -> str:
        """One token as it reads within a text. A special token gives its name."""
        data = self.token_bytes(token_id)
        if data is None:
            return self._vocabulary.piece(int(token_id)) or ""
        return data.decode(errors="replace")

    def token_bytes(self, token_id: int, first: bool = False) -> bytes | None:
        """What a token adds to a text, or None if it is left out. The `first` may lose a leading space."""
        if not first and (known := self._spellings.get(token_id)) is not None:
            return known
        piece = self._vocabulary.piece(int(token_id))
        if piece is None or token_id in self._vocabulary.special_ids:
            return None
        data = spell(piece, self._vocabulary.decoder, first)
        if not first:
            self._spellings[token_id] = data
        return data


def load_tokenizer(folder: Path) -> Tokenizer:
    """The tokenizer that `export_tokenizer` wrote into an engine folder."""
    settings = read_json(folder / SETTINGS_FILE)
    try:
        vocabulary: Vocabulary
        if options := settings.get("sentencepiece"):
            vocabulary = SentencePieceVocabulary(folder / SENTENCEPIECE_FILE, **options)
        else:
            vocabulary = JsonVocabulary(folder / JSON_FILE)
        return Tokenizer(vocabulary, settings["special_tokens"], settings["chat_template"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LlmcError(f"{folder / SETTINGS_FILE} is damaged ({error!r}). Build the engine again.") from None


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise LlmcError(
            f"The text holds a lone surrogate, U+{ord(text[error.start]):04X}, at character {error.start}. "
            "Pass valid Unicode."
        ) from None
    return text
