"""Checks a prompt of any kind and turns it into tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from llmc.base.errors import LlmcError, PromptTooLong, errors_about
from llmc.format.embedding import TextRules
from llmc.format.manifest import Manifest
from llmc.text.arrays import read_array
from llmc.text.chat import MAX_CHARACTERS, Message
from llmc.text.excerpts import character_limit, cut_pair, excerpt
from llmc.text.options import PLAIN, TextOptions, refusal
from llmc.text.rules import as_chat, chat_ending, instruction_length, instruction_of, lowered
from llmc.text.tokenizer import Tokenizer, check_text, load_tokenizer
from llmc.weights.recipes import Array

_NO_RULES = TextRules()


@dataclass(frozen=True)
class Prompt:
    """Given embeddings get negative tokens made from their bytes, for the prefix cache to tell apart."""

    tokens: list[int]
    embeds: Array | None = None
    is_chat: bool = False
    token_types: list[int] | None = None  # None is all zeros
    unpooled: int = 0  # leading tokens that pooling leaves out
    chat_text: str = ""  # as the template wrote it


@dataclass(frozen=True)
class _Reading:
    """What holds for all prompts of one call."""

    head: str
    truncate: bool
    new_tokens: int
    options: TextOptions
    rules: TextRules
    instruction: str
    needs_text: bool  # the caller asked for that instruction by name
    unpooled: int


@dataclass(frozen=True)
class _Text:
    """A text or a pair as the tokenizer gets it, and the chat that it was rendered from."""

    parts: list[str]
    chat: list[Message] | None


def as_list(prompts: Any) -> list[Any]:
    """A list of prompts from either that or one prompt."""
    if isinstance(prompts, np.ndarray) and prompts.dtype.kind in "OUT":  # strings; rows of two are pairs
        prompts = [*map(tuple, prompts.tolist())] if prompts.ndim == 2 else prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [prompts]
    if hasattr(prompts, "columns"):  # it would give the columns' names
        raise LlmcError("The prompts are a table. Give one of its columns, or a list of tuples for pairs.")
    if hasattr(prompts, "ndim") and getattr(prompts.dtype, "kind", "") not in tuple("OUT"):  # numbers
        is_float = "float" in str(prompts.dtype)
        return list(prompts) if prompts.ndim > 1 + is_float else [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], Integral | Mapping) else items


class PromptReader:
    def __init__(self, folder: Path, manifest: Manifest, pool_tokens: int) -> None:
        self.manifest, self._pool_tokens = manifest, pool_tokens
        self.max_length = min(manifest.max_seq_len, pool_tokens)
        self.tokenizer = load_tokenizer(folder) if manifest.no_text is None else None

    def need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            why = self.manifest.no_text
            raise LlmcError(
                f"This engine has no tokenizer, so it takes no {purpose}; give token ids. {why}"
            )
        return self.tokenizer

    def read(
        self,
        given: Any,
        head: str,
        truncate: bool = False,
        new_tokens: int = 0,
        options: TextOptions = PLAIN,
        prompt_name: str | None = None,
    ) -> Prompt:
        """`given` is a text, a pair, a chat, token ids, input embeddings, or an earlier call's result."""
        if isinstance(given, Prompt):
            return given
        reading = self._reading(head, truncate, new_tokens, options, prompt_name)
        return self._finish(self._prepare(given, reading), reading, None)

    def read_many(
        self, prompts: Sequence[Any], head: str, truncate: bool = False, prompt_name: str | None = None
    ) -> list[Prompt]:
        """Like `read` for each, with the plain texts tokenised in one call, on all cores."""
        reading = self._reading(head, truncate, 0, PLAIN, prompt_name)
        prepared = []
        for index, given in enumerate(prompts):
            with errors_about(f"Prompt {index}"):
                prepared.append(self._prepare(given, reading))
        texts = {
            index: text.parts[0]
            for index, text in enumerate(prepared)
            if isinstance(text, _Text) and len(text.parts) == 1 and text.chat is None
        }
        encoded = self.need_tokenizer("text").encode_many([*texts.values()]) if texts else []
        ids = dict(zip(texts, encoded, strict=True))
        results = []
        for index, item in enumerate(prepared):
            with errors_about(f"Prompt {index}"):
                results.append(self._finish(item, reading, ids.get(index)))
        return results

    def score_position(self, prompt: Prompt) -> int:
        """Where the classifier reads. Given embeddings have no ids to look for, so it is their end."""
        classifier, last = self.manifest.classifier, len(prompt.tokens) - 1
        if classifier and classifier.read_at == "first":
            return 0
        if classifier is None or classifier.read_at == "last" or prompt.embeds is not None:
            return last
        wanted = classifier.read_at == "last_marker"
        places = (i for i in range(last, -1, -1) if (prompt.tokens[i] in classifier.markers) == wanted)
        found = next(places, None)
        if found is None and wanted:
            raise LlmcError(
                f"The prompt has no EOS token (id {classifier.append}), where scores are read. Append it.",
            )
        return found or 0

    def _reading(
        self, head: str, truncate: bool, new_tokens: int, options: TextOptions, prompt_name: str | None
    ) -> _Reading:
        rules = self.manifest.text_rules if head == self.manifest.text_rules.head else _NO_RULES
        instruction, unpooled = instruction_of(rules, prompt_name), 0
        pools_all = rules.chat_format or self.manifest.embedding.include_prompt
        if instruction and self.tokenizer and not pools_all:
            unpooled = instruction_length(self.tokenizer, rules, instruction)
        if rules.chat_options:
            options = TextOptions(chat_template_kwargs=rules.chat_options)
        needs_text = bool(prompt_name and instruction)
        return _Reading(head, truncate, new_tokens, options, rules, instruction, needs_text, unpooled)

    def _prepare(self, given: Any, reading: _Reading) -> _Text | Prompt:
        if isinstance(given, np.ndarray) and given.dtype.kind in "OUT":
            given = given.tolist()
        is_chat = isinstance(given, list | tuple) and bool(given) and isinstance(given[0], Mapping)
        is_pair = isinstance(given, tuple) and [isinstance(text, str) for text in given] == [True, True]
        if reading.head == "generate" and not is_chat:
            for name in ("tools", "chat_template_kwargs", "continue_final_message"):
                if getattr(reading.options, name):
                    raise refusal(name, "needs a chat, but the prompt is not a list of messages.")
        is_text = isinstance(given, str) or (is_pair and reading.head != "generate")
        if reading.needs_text and not (is_text or (is_chat and reading.rules.chat_format)):
            raise refusal("prompt_name", "puts its prompt before a text, and this is none. Give the text.")
        if not (is_chat or is_text):
            return Prompt(*read_array(given, self.manifest.hidden_size))
        tokenizer, rules, context = self.need_tokenizer("text"), reading.rules, self.manifest.max_seq_len
        limit = min(context, rules.max_tokens or context)
        may_cut = reading.truncate or limit == rules.max_tokens
        chat = None
        if is_chat or rules.chat_format:
            chat = as_chat(rules, given, reading.instruction if rules.chat_format else "")
            most = MAX_CHARACTERS if may_cut else min(MAX_CHARACTERS, character_limit(limit))
            opens_turn = reading.head in ("generate", "logits")
            parts = [tokenizer.chat.render(chat, opens_turn, reading.options, most)]
        else:
            first, *second = given if is_pair else [given]
            parts = [reading.instruction + first, *map(str, second)]
        keep_end = reading.head == "generate" or self._cuts_start(reading, is_pair)
        for index, text in enumerate(parts):
            if len(text) > MAX_CHARACTERS:
                raise PromptTooLong(f"The prompt is too long: it has over {MAX_CHARACTERS} characters.")
            is_hopeless = len(text) > character_limit(limit) and not may_cut
            part = "" if is_hopeless else excerpt(tokenizer, text, limit, keep_end)
            if len(part) < len(text) and not may_cut:
                self._refuse_length(f"{len(text)} characters", fits_context=False)
            parts[index] = check_text(lowered(tokenizer, part) if rules.lower_case else part)
        return _Text(parts, chat)

    def _cuts_start(self, reading: _Reading, is_pair: bool) -> bool:
        """The tokenizer's own side counts where the cut is the tokenizer's own."""
        is_own = is_pair or reading.rules.max_tokens is not None
        return is_own and self.need_tokenizer("text").settings.truncates_start

    def _finish(self, item: _Text | Prompt, reading: _Reading, ids: list[int] | None) -> Prompt:
        is_text, head = isinstance(item, _Text), reading.head
        prompt = self._encode(item, reading, ids) if isinstance(item, _Text) else item
        if not prompt.tokens:
            raise LlmcError("The prompt is empty.")
        if reading.truncate:
            prompt = self._truncated(prompt, reading, is_text)
        classifier, tokens = self.manifest.classifier, prompt.tokens
        if head == "classify" and is_text and classifier and classifier.append is not None:
            present = set(classifier.markers) & set(tokens) or tokens[-1] == classifier.append
            if not present:
                types = prompt.token_types and [*prompt.token_types, prompt.token_types[-1]]
                prompt = replace(prompt, tokens=[*tokens, classifier.append], token_types=types)
                prompt = self._truncated(prompt, reading, is_text) if reading.truncate else prompt
        length, vocabulary = len(prompt.tokens), self.manifest.vocab_size
        if length > self.max_length - (head == "generate"):
            reserve = " and one more to generate" if head == "generate" else ""
            self._refuse_length(f"{length} tokens{reserve}", length <= self.manifest.max_seq_len)
        if prompt.embeds is None and not 0 <= min(prompt.tokens) <= max(prompt.tokens) < vocabulary:
            stray = next(token for token in prompt.tokens if not 0 <= token < vocabulary)
            raise LlmcError(f"Token id {stray} is outside the vocabulary of {vocabulary}.")
        return prompt

    def _encode(self, text: _Text, reading: _Reading, ids: list[int] | None) -> Prompt:
        tokenizer, limit = self.need_tokenizer("text"), reading.rules.max_tokens
        if len(text.parts) == 2:
            pair = tokenizer.encode_pair(*text.parts)
            if reading.truncate:
                limit = min(limit or self.manifest.max_seq_len, self.manifest.max_seq_len)
            if limit and len(pair.ids) > limit:
                pair = cut_pair(pair, limit, self._cuts_start(reading, True))
            types = pair.types if tokenizer.settings.token_types else None
            return Prompt(pair.ids, token_types=types, unpooled=reading.unpooled)
        if ids is None:
            # a template writes them
            ids = tokenizer.encode(text.parts[0], add_special_tokens=not text.chat)
        if limit and len(ids) > limit:
            opening, closing = (
                ([], chat_ending(tokenizer, reading.rules, text.chat)) if text.chat else tokenizer.frame()
            )
            first = len(opening) if self._cuts_start(reading, False) else max(0, limit - len(closing))
            ids = ids[:first] + ids[len(ids) - limit + first :]
        if text.chat:
            return Prompt(ids, is_chat=True, chat_text=text.parts[0])
        return Prompt(ids, unpooled=reading.unpooled)

    def _truncated(self, prompt: Prompt, reading: _Reading, is_text: bool) -> Prompt:
        """Generation keeps a prompt's end, with room for its answer, and other heads its start.

        The special tokens round a text stay, as does the one that a classifier reads. The limit is the
        context and never the pool, whose size depends on the machine.
        """
        tokens, head = prompt.tokens, reading.head
        context, classifier = self.manifest.max_seq_len, self.manifest.classifier
        if len(tokens) <= context - (head == "generate"):
            return prompt
        opening, closing = self.need_tokenizer("text").frame() if is_text else ([], [])
        if head == "generate":
            room = context - min(reading.new_tokens, context // 2)
            first = min(len(opening), room - 1) if tokens[: len(opening)] == opening else 0
        else:
            last = len(closing) if closing and tokens[-len(closing) :] == closing else 0
            if head == "classify" and classifier and tokens[-1] in (classifier.append, *classifier.markers):
                last = max(last, 1)
            room, first = context, max(1, context - last)
        kept = [*range(first), *range(len(tokens) - room + first, len(tokens))]
        return replace(
            prompt,
            tokens=[tokens[i] for i in kept],
            embeds=None if prompt.embeds is None else prompt.embeds[kept],
            token_types=prompt.token_types and [prompt.token_types[i] for i in kept],
        )

    def _refuse_length(self, size: str, fits_context: bool) -> NoReturn:
        context = self.manifest.max_seq_len
        if fits_context and self._pool_tokens < context:
            limit = f"the cache pool holds {self._pool_tokens}; raise kv_cache_tokens"
        elif self.manifest.causal or "max_seq_len" in self.manifest.options:
            limit = (
                f"the context is {context} tokens; build with a larger --max-seq-len, or ask to truncate"
            )
        else:  # an encoder's learned positions end there
            limit = f"the model's context is {context} tokens; shorten it, or ask to truncate"
        raise PromptTooLong(f"The prompt is too long: it has {size}, and {limit}.")
