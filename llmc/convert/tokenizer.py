"""Puts a checkpoint's tokenizer into an engine folder: its file as it came, and its settings."""

import json
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from llmc.base.errors import LlmcError, warn
from llmc.base.files import read_start
from llmc.convert.tokenizer_config import (
    TEMPLATE_FOLDER,
    TOKEN_FLAGS,
    TokenizerConfig,
    read_tokenizer_config,
)
from llmc.text.tokenizer import (
    JSON_FILE,
    SENTENCEPIECE_FILE,
    SETTINGS_FILE,
    WORD_PIECE_FILE,
    TokenizerSettings,
    open_tokenizer,
)
from llmc.text.vocabulary import library_errors, read_sentencepiece, read_tokenizer_json

TOKENIZER_PATTERNS: list[str] = [
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.model.v*",
    "vocab.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATE_FOLDER}/*.jinja",
]
_UNREAD_FORMATS = ("tekken.json", "vocab.json", "sentencepiece.bpe.model", WORD_PIECE_FILE)
_CONVERT = f"Save it as {JSON_FILE} with transformers' save_pretrained, and build again."


def export_tokenizer(source: Path, out: Path, config_folder: Path | None = None) -> str | None:
    """Write the tokenizer of `source` into `out`, or say that there is none. An unreadable one raises.

    `config_folder` holds the model's config.json, where `source` is an adapter.
    """
    path = _vocabulary_file(source)
    if path is None:
        return _no_text(source, warns=config_folder is None)
    config = read_tokenizer_config(source, config_folder)
    if path.name == WORD_PIECE_FILE and config.pipeline != "bert":
        return _no_text(source, warns=config_folder is None)
    named = dict(config.chat_templates)
    settings = TokenizerSettings(
        special_tokens=config.special_tokens,
        chat_template=named.pop("default", None),
        named_templates=named,
        response_template=config.response_template,
        token_types=config.token_types,
        truncates_start=config.truncation_side == "left",
        spells_special=config.spells_special,
    )
    is_sentencepiece = path.name.startswith(SENTENCEPIECE_FILE)
    settings = (_with_sentencepiece if is_sentencepiece else _with_pipeline)(settings, path, config)
    open_tokenizer(path, settings)  # what would fail at load fails now
    shutil.copyfile(path, out / (SENTENCEPIECE_FILE if is_sentencepiece else path.name))
    (out / SETTINGS_FILE).write_text(json.dumps(asdict(settings), indent=1) + "\n")
    return None


def _vocabulary_file(source: Path) -> Path | None:
    versioned = source.glob(f"{SENTENCEPIECE_FILE}.v*")
    newest_first = sorted(versioned, key=lambda path: [*map(int, re.findall(r"\d+", path.name))])[::-1]
    candidates = [source / JSON_FILE, source / SENTENCEPIECE_FILE, *newest_first, source / WORD_PIECE_FILE]
    errors = []
    for path in (path for path in candidates if path.exists() or path.is_symlink()):
        try:
            read_start(path, 1024)
        except LlmcError as error:  # a clone may hold one file as a Git LFS pointer and the other whole
            errors.append(error)
            continue
        if errors:
            warn(f"{errors[0]} {path.name} is used in its place.")
        return path
    if errors:
        raise errors[0]
    return None


def _no_text(source: Path, warns: bool) -> str:
    """A format that llmc has no reader for gives an engine for token ids."""
    for name in _UNREAD_FORMATS:
        if (source / name).exists():
            reason = f"The checkpoint's tokenizer is a {name}, which llmc does not read for this model. {_CONVERT}"
            if warns:  # not for an adapter, whose base may have a tokenizer
                warn(f"The engine will take only token ids. {reason}")
            return reason
    return f"The checkpoint has no {JSON_FILE} or {SENTENCEPIECE_FILE}: add one and build again."


def _with_pipeline(settings: TokenizerSettings, path: Path, config: TokenizerConfig) -> TokenizerSettings:
    """As in transformers 5, the file's post-processor adds BOS and EOS, whatever `add_bos_token` says."""
    own, side = {}, config.truncation_side
    if path.name == JSON_FILE:
        model = read_tokenizer_json(path)
        with library_errors(f"The added tokens of {path} cannot be read"):
            own = model.get_added_tokens_decoder()
        side = side or (model.truncation or {}).get("direction")
    stored = {token.content: _fields(token) for token in own.values()}
    wanted = [_fields(token) for _, token in config.tokens_over(own)]
    usual = {role: name for role, name in config.usual.items() if name in stored}
    return replace(
        settings,
        special_tokens=usual | settings.special_tokens,
        truncates_start=side == "left",
        word_pieces=path.name == WORD_PIECE_FILE,
        added_tokens=[token for token in wanted if token != stored.get(token["content"])],
        pipeline=config.pipeline,
        pipeline_options=config.pipeline_options,
    )


def _fields(token: AddedToken) -> dict[str, Any]:
    return {name: getattr(token, name) for name in ("content", *TOKEN_FLAGS)}


def _with_sentencepiece(
    settings: TokenizerSettings,
    path: Path,
    config: TokenizerConfig,
) -> TokenizerSettings:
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
                {
                    "id": i,
                    "content": t.content,
                    "special": t.special,
                    "lstrip": t.lstrip,
                    "rstrip": t.rstrip,
                }
                for i, t in sorted(added.items())
            ],
            "prefix_ids": bos if config.add_bos else [],
            "suffix_ids": eos if config.add_eos else [],
            "prefix_space": config.prefix_space if prefixes else "never",
            "reuse_space": config.pipeline == "llama" or config.prefix_space == "first",
        }
        return replace(settings, special_tokens=special, sentencepiece=options)
