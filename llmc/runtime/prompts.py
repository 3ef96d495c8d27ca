"""Checks a prompt of any kind and turns it into tokens."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from llmc.core.errors import LlmcError, brief
from llmc.core.manifest import Manifest
from llmc.core.weights import Array

if TYPE_CHECKING:
    from llmc.runtime.tokenizer import Tokenizer

MAX_CHARACTERS = 1 << 24


@dataclass(frozen=True)
class Prompt:
    """Given embeddings get negative tokens made from their bytes, so that the prefix cache tells them apart."""

    tokens: list[int]
    embeds: Array | None = None
    is_chat: bool = False


def as_list(prompts: Any) -> list[Any]:
    """A list of prompts from either that or one prompt."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    if hasattr(prompts, "ndim"):
        is_float = "float" in str(prompts.dtype)
        return list(prompts) if prompts.ndim > 1 + is_float else [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping) else items


class PromptReader:
    def __init__(self, folder: Path, manifest: Manifest, pool_tokens: int) -> None:
        self._manifest, self._pool_tokens = manifest, pool_tokens
        self.max_length = min(manifest.max_seq_len, pool_tokens)
        self.tokenizer: Tokenizer | None = None
        if manifest.no_text is None:
            from llmc.runtime.tokenizer import load_tokenizer

            self.tokenizer = load_tokenizer(folder)

    def need_tokenizer(self, purpose: str) -> "Tokenizer":
        if self.tokenizer is None:
            raise LlmcError(
                f"This engine has no tokenizer, so it takes no {purpose}; give token ids. {self._manifest.no_text}"
            )
        return self.tokenizer

    def read(self, given: Any, head: str, truncate: bool = False, new_tokens: int = 0) -> Prompt:
        """With `truncate`, generation keeps a prompt's end, with room for its answer; other heads keep its start."""
        is_chat = isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)
        is_text = is_chat or isinstance(given, str)
        prompt = Prompt(self._encode(given, head), is_chat=is_chat) if is_text else self._from_array(given)
        tokens, classifier = prompt.tokens, self._manifest.classifier
        if not tokens:
            raise LlmcError("The prompt is empty.")
        room = self.max_length - (head == "generate")
        if truncate and len(tokens) > room:
            keep = (
                slice(min(new_tokens, self.max_length // 2) - self.max_length, None)
                if head == "generate"
                else slice(room)
            )
            marked = classifier is not None and tokens[-1] in (classifier.append, *classifier.markers)
            tokens = [*tokens[: room - 1], tokens[-1]] if marked and head == "classify" else tokens[keep]
            prompt = Prompt(tokens, None if prompt.embeds is None else prompt.embeds[keep], is_chat)
        if head == "classify" and is_text and classifier and classifier.append is not None:
            present = set(classifier.markers) & set(tokens) or tokens[-1] == classifier.append
            if not present:
                prompt = Prompt([*(tokens[: room - 1] if truncate else tokens), classifier.append])
        self._check_length(len(prompt.tokens), room)
        if prompt.embeds is None and not 0 <= min(prompt.tokens) <= max(prompt.tokens) < self._manifest.vocab_size:
            stray = next(token for token in prompt.tokens if not 0 <= token < self._manifest.vocab_size)
            raise LlmcError(f"Token id {stray} is outside the vocabulary of {self._manifest.vocab_size}.")
        return prompt

    def score_position(self, prompt: Prompt) -> int:
        """Where the classifier reads. Given embeddings have no ids to look for, and are read at their end."""
        classifier, last = self._manifest.classifier, len(prompt.tokens) - 1
        if classifier is None or classifier.read_at == "last" or prompt.embeds is not None:
            return last
        wanted = classifier.read_at == "last_marker"
        found = next((i for i in range(last, -1, -1) if (prompt.tokens[i] in classifier.markers) == wanted), None)
        if found is None and wanted:
            raise LlmcError(
                f"The prompt has no EOS token (id {classifier.markers[0]}), where scores are read. Append it."
            )
        return found or 0

    def _encode(self, given: Any, head: str) -> list[int]:
        tokenizer = self.need_tokenizer("text")
        if not isinstance(given, str):
            return tokenizer.encode_chat(given, add_generation_prompt=head in ("generate", "logits"))
        if len(given) > MAX_CHARACTERS:
            raise LlmcError(f"The prompt has {len(given)} characters, over the limit of {MAX_CHARACTERS}.")
        return tokenizer.encode(given)

    def _from_array(self, given: Any) -> Prompt:
        if hasattr(given, "detach"):  # a torch tensor
            given = (given.float() if given.is_floating_point() else given).detach().cpu()
            given = given.numpy()
        try:
            array = np.asarray(given)
        except (ValueError, OverflowError):
            array = np.asarray(None)
        if array.ndim == 1 and (array.dtype.kind in "iu" or not len(array)):
            return Prompt(array.tolist())
        if array.ndim != 2 or "float" not in array.dtype.name:
            raise LlmcError(
                "A prompt is a string, a list of token ids, a list of chat messages "
                f"or a [tokens, hidden] float array, not {brief(given)}."
            )
        if array.shape[1] != self._manifest.hidden_size:
            raise LlmcError(f"Input embeddings must be {self._manifest.hidden_size} wide, not {array.shape[1]}.")
        with np.errstate(over="ignore"):
            embeds = array.astype(np.float32, order="C")
        if not np.isfinite(embeds).all():
            raise LlmcError("The input embeddings hold NaN or infinity.")
        return Prompt([-1 - (int.from_bytes(hashlib.sha256(row).digest()[:8]) >> 1) for row in embeds], embeds)

    def _check_length(self, length: int, room: int) -> None:
        if length <= room:
            return
        if self._pool_tokens < self._manifest.max_seq_len and length <= self._manifest.max_seq_len:
            limit = f"the cache pool holds {self._pool_tokens}; raise kv_cache_tokens"
        else:
            limit = f"the context is {self._manifest.max_seq_len}; build with a larger --max-seq-len"
        reserve = " and one more to generate" if room < self.max_length else ""
        raise LlmcError(f"The prompt is too long: it has {length} tokens{reserve}, and {limit}, or ask to truncate.")
