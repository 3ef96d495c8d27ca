"""What a checkpoint says about its tokenizer, gathered from the several files that may say it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from llmc.base.errors import LlmcError, brief, warn
from llmc.base.files import read_json, read_text

TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
TEMPLATE_FOLDER = "additional_chat_templates"
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>"}
_CLASS_TOKENS = {
    "bert": {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    "roberta": _ROBERTA_TOKENS | {"mask_token": "<mask>"},
    "xlm-roberta": _ROBERTA_TOKENS | {"mask_token": "<mask>"},
}
# What other classes take for a role that the settings leave out.
_USUAL_TOKENS = {
    "LlamaTokenizer": _LLAMA_TOKENS,
    "GemmaTokenizer": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "Qwen2Tokenizer": dict.fromkeys(("pad_token", "eos_token", "unk_token"), "<|endoftext|>"),
}
# Classes of transformers that put their own steps over the file's, and the pipeline that does the same.
_PIPELINES = {
    "LlamaTokenizer": "llama",
    "GPT2Tokenizer": "gpt2",
    "Qwen2Tokenizer": "qwen2",
    "BertTokenizer": "bert",
    "DistilBertTokenizer": "bert",
    "RobertaTokenizer": "roberta",
    "XLMRobertaTokenizer": "xlm-roberta",
}
_DEFAULT_CLASSES = {
    "bert": "BertTokenizer",
    "distilbert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text", "t5gemma"), "GemmaTokenizer"),
}
# transformers loads these model types with a class of its own choice, whatever `tokenizer_class` says.
_OWN_CLASS_MODEL_TYPES = (
    *("granite", "granitemoe", "internlm2", "mistral", "mixtral"),
    *("modernbert", "olmo2", "persimmon", "phi3", "qwen2"),
)


@dataclass(frozen=True)
class TokenizerConfig:
    named: dict[str, AddedToken]  # by role: bos_token, eos_token and so on
    usual: dict[str, str]  # the class's own for the other roles
    unnamed: list[AddedToken]  # special tokens with neither a role nor an id
    added: dict[int, AddedToken]
    chat_templates: dict[str, str]
    response_template: dict[str, Any] | None
    pipeline: str | None
    pipeline_options: dict[str, Any]
    prefix_space: str
    add_bos: bool
    add_eos: bool
    token_types: bool
    truncation_side: str | None
    spells_special: bool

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


def read_tokenizer_config(source: Path, model_folder: Path | None = None) -> TokenizerConfig:
    """`model_folder` holds the model's config.json, if `source` does not."""
    config = _optional_json(source / "tokenizer_config.json")
    model = _optional_json((model_folder or source) / "config.json")
    model_type = str(model.get("model_type"))
    stated = config.get("tokenizer_class") or model.get("tokenizer_class")
    counts = stated and model_type not in _OWN_CLASS_MODEL_TYPES
    class_name = str(stated if counts else _DEFAULT_CLASSES.get(model_type)).removesuffix("Fast")
    pipeline = _PIPELINES.get(class_name)
    # Mistral's own format has no settings, and InternLM's class is checkpoint code. Both start with BOS.
    add_bos = config.get("add_bos_token", not config or str(stated).startswith("InternLM"))
    if "added_tokens_decoder" not in config:  # it replaced the two older files
        config |= _optional_json(source / "special_tokens_map.json")
    if pipeline == "llama" and not (source / "tokenizer.json").exists():
        config = _LLAMA_TOKENS | config
    config = _CLASS_TOKENS.get(str(pipeline), {}) | config
    prefix_space = "always" if config.get("legacy", pipeline != "llama") else "first"
    if pipeline == "llama" and config.get("add_prefix_space") is False:
        prefix_space = "never"
    inputs = _field(config, "model_input_names", list)

    extra = config.get("extra_special_tokens") or {}
    roles = {key: value for key, value in config.items() if key.endswith("_token")}
    roles |= extra if isinstance(extra, dict) else {}
    named = {
        role: _token(value) for role, value in roles.items() if value and isinstance(value, str | dict)
    }
    listed = extra if isinstance(extra, list) else _field(config, "additional_special_tokens", list)
    unnamed = [_token(value) for value in listed]
    return TokenizerConfig(
        named=named,
        usual={
            role: name for role, name in _USUAL_TOKENS.get(class_name, {}).items() if role not in config
        },
        unnamed=unnamed,
        added=_added_tokens(source, config, {token.content for token in (*named.values(), *unnamed)}),
        chat_templates=_chat_templates(source, config),
        response_template=_field(config, "response_template", dict) or None,
        pipeline=pipeline,
        pipeline_options=_pipeline_options(pipeline, config, named, prefix_space),
        prefix_space=prefix_space,
        add_bos=bool(add_bos),
        add_eos=bool(config.get("add_eos_token")),
        token_types="token_type_ids" in inputs if inputs else class_name == "BertTokenizer",
        truncation_side=config.get("truncation_side"),
        spells_special=bool(config.get("split_special_tokens")),
    )


def _pipeline_options(
    pipeline: str | None, config: dict[str, Any], named: dict[str, AddedToken], prefix_space: str
) -> dict[str, Any]:
    if pipeline is None:
        return {}
    if pipeline == "llama":
        return {"prefix_space": prefix_space}
    if pipeline in ("gpt2", "qwen2"):
        return {"prefix_space": bool(config.get("add_prefix_space"))}
    roles = ("bos_token", "eos_token") if pipeline == "xlm-roberta" else ("cls_token", "sep_token")
    if not named.keys() >= set(roles):
        raise LlmcError(f"The tokenizer's settings must name its {' and '.join(roles)}.")
    frame = {"first": named[roles[0]].content, "last": named[roles[1]].content}
    if pipeline != "bert":
        return {**frame, "prefix_space": bool(config.get("add_prefix_space", pipeline == "xlm-roberta"))}
    return {
        **frame,
        "lower": bool(config.get("do_lower_case", True)),
        "chinese": bool(config.get("tokenize_chinese_chars", True)),
        "strip_accents": config.get("strip_accents"),
    }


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
    flags = {flag: bool(fields[flag]) for flag in TOKEN_FLAGS if flag in fields}
    return AddedToken(content, **flags | {"special": special or flags.get("special", False)})


def _chat_templates(source: Path, config: dict[str, Any]) -> dict[str, str]:
    try:
        paths = {path.stem: path for path in sorted(source.glob(f"{TEMPLATE_FOLDER}/*.jinja"))}
        if (source / "chat_template.jinja").exists():
            paths["default"] = source / "chat_template.jinja"
        if paths:
            return {name: read_text(path) for name, path in paths.items()}
        # chat_template.json belongs to a processor, so the tokenizer's own template comes first.
        found = config.get("chat_template")
        found = found or _optional_json(source / "chat_template.json").get("chat_template")
        if not found:
            return {}
        if isinstance(found, list) and all(isinstance(item, dict) for item in found):
            found = {str(item.get("name")): item.get("template") for item in found}
        templates = found if isinstance(found, dict) else {"default": found}
        if all(isinstance(template, str) for template in templates.values()):
            return templates
        raise LlmcError(f"The chat template is {brief(found)}, not text or a list of named templates.")
    except LlmcError as error:
        warn(f"{error} The engine will take text, but no chat messages.")
        return {}


def _field(config: dict[str, Any], key: str, kind: type) -> Any:
    value = config.get(key) or kind()
    if not isinstance(value, kind):
        raise LlmcError(f"The tokenizer's {key} must be a {kind.__name__}, not {brief(value)}.")
    return value


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
