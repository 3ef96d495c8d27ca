"""Puts a checkpoint's tokenizer into an engine folder, in the form that the runtime reads."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, decoders, pre_tokenizers

from llmc.base.errors import LlmcError
from llmc.convert.tokenizer_config import TokenizerConfig, read_tokenizer_config
from llmc.text.tokenizer import JSON_FILE, SENTENCEPIECE_FILE, SETTINGS_FILE
from llmc.text.vocabulary import library_errors, read_sentencepiece, read_tokenizer_json

TOKENIZER_PATTERNS: list[str] = [
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v*",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
]
_UNREAD_FORMATS = ("tekken.json", "vocab.json", "vocab.txt")


def export_tokenizer(source: Path, out: Path) -> str | None:
    """Write the tokenizer of the checkpoint `source` into `out`, or nothing, and say why no text is taken."""
    try:
        files = _convert(source)
    except LlmcError as error:
        return str(error)
    for name, data in files.items():
        (out / name).write_bytes(data)
    return None


def _convert(source: Path) -> dict[str, bytes]:
    paths = _vocabulary_files(source)
    config = read_tokenizer_config(source)
    errors = []
    for path in paths:  # a clone may hold one file as a Git LFS pointer and the other whole
        try:
            files, settings = (_from_json if path.name == JSON_FILE else _from_sentencepiece)(path, config)
        except LlmcError as error:
            errors.append(error)
            continue
        settings["chat_template"] = config.chat_template
        return files | {SETTINGS_FILE: json.dumps(settings, indent=1).encode() + b"\n"}
    raise errors[0]


def _vocabulary_files(source: Path) -> list[Path]:
    """The files to try, best first."""
    versioned = source.glob(f"{SENTENCEPIECE_FILE}.v*")
    newest_first = sorted(versioned, key=lambda path: [*map(int, re.findall(r"\d+", path.name))])[::-1]
    candidates = [source / JSON_FILE, source / SENTENCEPIECE_FILE, *newest_first]
    if paths := [path for path in candidates if path.exists()]:
        return paths
    for name in _UNREAD_FORMATS:
        if (source / name).exists():
            raise LlmcError(
                f"The checkpoint's tokenizer is a {name}, which llmc does not read: "
                f"save it as {JSON_FILE} with transformers' save_pretrained, and build again."
            )
    raise LlmcError(f"The checkpoint has no {JSON_FILE} or {SENTENCEPIECE_FILE}: add one and build again.")


def _from_json(path: Path, config: TokenizerConfig) -> tuple[dict[str, bytes], dict[str, Any]]:
    """As in transformers 5, the file's post-processor adds BOS and EOS, whatever `add_bos_token` says."""
    model = read_tokenizer_json(path)
    with library_errors(f"{path} cannot be used with the tokenizer settings beside it"):
        model.no_padding()
        model.no_truncation()
        if getattr(model.model, "dropout", None):
            model.model.dropout = None
        if config.llama_class and "ByteFallback" in repr(model.decoder):
            model.normalizer = None
            model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=config.prefix_space, split=False)
            strip = [] if config.prefix_space == "never" else [decoders.Strip(" ", left=1)]
            model.decoder = decoders.Sequence(
                [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
            )
        tokens = config.tokens_over(model.get_added_tokens_decoder())
        model.add_tokens([token for _, token in tokens])
        model.encode("")  # a post-processor may name a token that it does not define
        return {JSON_FILE: model.to_str().encode()}, {"special_tokens": config.special_tokens}


def _from_sentencepiece(path: Path, config: TokenizerConfig) -> tuple[dict[str, bytes], dict[str, Any]]:
    model = read_sentencepiece(path)
    with library_errors(f"{path} cannot be used with the tokenizer settings beside it"):
        pieces = model.id_to_piece(list(range(len(model))))
        controls = {
            i: AddedToken(piece, special=True)
            for i, piece in enumerate(pieces)
            if model.is_control(i) or model.is_unknown(i)
        }
        tokens = config.tokens_over(controls)
        piece_ids = {piece: i for i, piece in enumerate(pieces)}
        added = {i: token for i, token in tokens if i is not None}
        for token in (token for i, token in tokens if i is None):
            added[piece_ids.get(token.content, max(len(pieces) - 1, *added) + 1)] = token

        own = {"bos_token": model.bos_id(), "eos_token": model.eos_id(), "unk_token": model.unk_id()}
        special = {name: added[i].content for name, i in own.items() if i in added} | config.special_tokens
        ids = {token.content: i for i, token in added.items()}
        bos, eos = ([ids[special[name]]] if name in special else [] for name in ("bos_token", "eos_token"))
        prefixes = model.normalize("a").startswith("▁")
        options = {
            "added_tokens": [
                {"id": i, "content": t.content, "special": t.special, "lstrip": t.lstrip, "rstrip": t.rstrip}
                for i, t in sorted(added.items())
            ],
            "prefix_ids": bos if config.add_bos else [],
            "suffix_ids": eos if config.add_eos else [],
            "prefix_space": config.prefix_space if prefixes else "never",
            "reuse_space": config.llama_class or config.prefix_space == "first",
        }
        files = {SENTENCEPIECE_FILE: model.serialized_model_proto()}
        return files, {"special_tokens": special, "sentencepiece": options}
