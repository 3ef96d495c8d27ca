"""Checks a prompt of any kind and turns it into tokens."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from llmc.base.errors import LlmcError, brief
from llmc.format.manifest import Manifest
from llmc.weights.recipes import Array

if TYPE_CHECKING:
    from llmc.text.tokenizer import Tokenizer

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
    if hasattr(prompts, "ndim") and getattr(prompts.dtype, "kind", "") not in tuple("OUT"):  # numbers, not strings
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
            from llmc.text.tokenizer import load_tokenizer

            self.tokenizer = load_tokenizer(folder)

    def need_tokenizer(self, purpose: str) -> "Tokenizer":
        if self.tokenizer is None:
            raise LlmcError(
                f"This engine has no tokenizer, so it takes no {purpose}; give token ids. {self._manifest.no_text}"
            )
        return self.tokenizer

    def read(self, given: Any, head: str, truncate: bool = False, new_tokens: int = 0) -> Prompt:
        is_chat = isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)
        is_text = is_chat or isinstance(given, str)
        prompt = Prompt(self._encode(given, head), is_chat=is_chat) if is_text else self._from_array(given)
        if not prompt.tokens:
            raise LlmcError("The prompt is empty.")
        if truncate:
            prompt = self._truncated(prompt, head, is_text, new_tokens)
        classifier, tokens = self._manifest.classifier, prompt.tokens
        if head == "classify" and is_text and classifier and classifier.append is not None:
            present = set(classifier.markers) & set(tokens) or tokens[-1] == classifier.append
            if not present:
                prompt = Prompt([*tokens, classifier.append])
                prompt = self._truncated(prompt, head, is_text, new_tokens) if truncate else prompt
        self._check_length(len(prompt.tokens), self.max_length - (head == "generate"))
        if prompt.embeds is None and not 0 <= min(prompt.tokens) <= max(prompt.tokens) < self._manifest.vocab_size:
            stray = next(token for token in prompt.tokens if not 0 <= token < self._manifest.vocab_size)
            raise LlmcError(f"Token id {stray} is outside the vocabulary of {self._manifest.vocab_size}.")
        return prompt

    def _truncated(self, prompt: Prompt, head: str, is_text: bool, new_tokens: int) -> Prompt:
        """Generation keeps a prompt's end, with room for its answer, and other heads its start.

        The special tokens round a text stay, as does the one that a classifier reads. The limit is the
        context and never the pool, whose size depends on the machine.
        """
        tokens, context, classifier = prompt.tokens, self._manifest.max_seq_len, self._manifest.classifier
        if len(tokens) <= context - (head == "generate"):
            return prompt
        opening, closing = self.need_tokenizer("text").frame() if is_text else ([], [])
        if head == "generate":
            room = context - min(new_tokens, context // 2)
            first = min(len(opening), room - 1) if tokens[: len(opening)] == opening else 0
        else:
            last = len(closing) if closing and tokens[-len(closing) :] == closing else 0
            if head == "classify" and classifier and tokens[-1] in (classifier.append, *classifier.markers):
                last = max(last, 1)
            room, first = context, max(1, context - last)
        kept = [*range(first), *range(len(tokens) - room + first, len(tokens))]
        return Prompt([tokens[i] for i in kept], None if prompt.embeds is None else prompt.embeds[kept], prompt.is_chat)

    def score_position(self, prompt: Prompt) -> int:
        """Where the classifier reads. Given embeddings have no ids to look for, and are read at their end."""
        classifier, last = self._manifest.classifier, len(prompt.tokens) - 1
        if classifier is None or classifier.read_at == "last" or prompt.embeds is not None:
            return last
        wanted = classifier.read_at == "last_marker"
        found = next((i for i in range(last, -1, -1) if (prompt.tokens[i] in classifier.markers) == wanted), None)
        if found is None and wanted:
            raise LlmcError(f"The prompt has no EOS token (id {classifier.append}), where scores are read. Append it.")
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
        if array.ndim > 1 and len(array) == 1 and (array.ndim == 3 or array.dtype.kind in "iu"):
            array = array[0]  # a batch of one, as tokenizers and models give it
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
            limit = (
                f"the context is {self._manifest.max_seq_len}; build with a larger --max-seq-len, or ask to truncate"
            )
        reserve = " and one more to generate" if room < self.max_length else ""
        raise LlmcError(f"The prompt is too long: it has {length} tokens{reserve}, and {limit}.")
