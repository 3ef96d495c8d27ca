"""What a checkpoint says about its tokenizer, gathered from the several files that may say it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from llmc.base.errors import LlmcError, brief, warn
from llmc.base.files import read_json, read_text

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# transformers loads these model types with a class of its own choice, whatever `tokenizer_class` says.
_OWN_CLASS_MODEL_TYPES = ("internlm2", "mistral", "persimmon", "qwen2")


@dataclass(frozen=True)
class TokenizerConfig:
    named: dict[str, AddedToken]  # by role: bos_token, eos_token and so on
    unnamed: list[AddedToken]  # special tokens with neither a role nor an id
    added: dict[int, AddedToken]
    chat_template: str | None
    llama_class: bool  # transformers' LlamaTokenizer, which puts its own handling of spaces over the file's
    prefix_space: str
    add_bos: bool
    add_eos: bool

    @property
    def special_tokens(self) -> dict[str, str]:
        return {role: token.content for role, token in self.named.items()}

    def tokens_over(self, own: dict[int, AddedToken]) -> list[tuple[int | None, AddedToken]]:
        """A vocabulary's `own` added tokens and these, each once, with its id where one is given."""
        tokens: dict[str, tuple[int | None, AddedToken]] = {
            token.content: (i, token) for i, token in sorted((own | self.added).items())
        }
        for token in *self.named.values(), *self.unnamed:
            tokens.setdefault(token.content, (None, token))
        for token in self.named.values():
            tokens[token.content][1].special = True
        return list(tokens.values())


def read_tokenizer_config(source: Path) -> TokenizerConfig:
    config = _optional_json(source / "tokenizer_config.json")
    class_name = str(config.get("tokenizer_class")).removesuffix("Fast")
    # Mistral's own format has no settings, and InternLM's class is checkpoint code. Both start with BOS.
    add_bos = config.get("add_bos_token", not config or class_name.startswith("InternLM"))
    llama_class = (
        class_name == "LlamaTokenizer"
        and _optional_json(source / "config.json").get("model_type") not in _OWN_CLASS_MODEL_TYPES
    )
    if "added_tokens_decoder" not in config:  # it replaced the two older files
        config |= _optional_json(source / "special_tokens_map.json")
    if llama_class and not (source / "tokenizer.json").exists():
        config = _LLAMA_TOKENS | config
    prefix_space = "always" if config.get("legacy", not llama_class) else "first"

    extra = config.get("extra_special_tokens") or {}
    roles = {key: value for key, value in config.items() if key.endswith("_token")}
    roles |= extra if isinstance(extra, dict) else {}
    named = {role: _token(value) for role, value in roles.items() if value and isinstance(value, str | dict)}
    listed = extra if isinstance(extra, list) else _field(config, "additional_special_tokens", list)
    unnamed = [_token(value) for value in listed]
    return TokenizerConfig(
        named=named,
        unnamed=unnamed,
        added=_added_tokens(source, config, {token.content for token in (*named.values(), *unnamed)}),
        chat_template=_chat_template(source, config),
        llama_class=llama_class,
        prefix_space="never" if llama_class and config.get("add_prefix_space") is False else prefix_space,
        add_bos=bool(add_bos),
        add_eos=bool(config.get("add_eos_token")),
    )


def _added_tokens(source: Path, config: dict[str, Any], special: set[str]) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in config:
        entries = list(_field(config, "added_tokens_decoder", dict).items())
    else:
        ids = _optional_json(source / "added_tokens.json")
        entries = [(i, {"content": text, "special": text in special}) for text, i in ids.items()]
    for i, value in entries:
        if not (str(i).isdecimal() and len(str(i)) < 10):
            raise LlmcError(f"The tokenizer's settings give {brief(i)} as the id of {brief(value)}.")
    return {int(i): _token(value, special=False) for i, value in entries}


def _token(value: object, special: bool = True) -> AddedToken:
    fields = value if isinstance(value, dict) else {"content": value}
    content = fields.get("content")
    if not isinstance(content, str) or not content or content.encode(errors="ignore").decode() != content:
        raise LlmcError(f"The tokenizer's settings list {brief(value)}, which is not a token.")
    flags = {flag: bool(fields[flag]) for flag in _TOKEN_FLAGS if flag in fields}
    return AddedToken(content, **flags | {"special": special or flags.get("special", False)})


def _chat_template(source: Path, config: dict[str, Any]) -> str | None:
    try:
        if (source / "chat_template.jinja").exists():
            return read_text(source / "chat_template.jinja")
        # chat_template.json belongs to a processor, so the tokenizer's own template comes first.
        found = config.get("chat_template") or _optional_json(source / "chat_template.json").get("chat_template")
        if isinstance(found, list):
            found = {str(item.get("name")): item.get("template") for item in found if isinstance(item, dict)}
        template = found.get("default", found) if isinstance(found, dict) else found
        if template is None or isinstance(template, str):
            return template
        raise LlmcError(f'The chat template is {brief(found)}, not text or a list with one named "default".')
    except LlmcError as error:
        warn(f"{error} The engine will take text, but no chat messages.")
        return None


def _field(config: dict[str, Any], key: str, kind: type) -> Any:
    value = config.get(key) or kind()
    if not isinstance(value, kind):
        raise LlmcError(f"The tokenizer's {key} must be a {kind.__name__}, not {brief(value)}.")
    return value


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
