"""Reads prompts and parameters as clients send them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from llmc.base.errors import LlmcError, brief
from llmc.base.files import parse_json
from llmc.weights.recipes import Array

# Parameters of vLLM that llmc lacks, each with the value at which it changes nothing. Clients often send these.
_VLLM_NEUTRAL: dict[str, Any] = {
    "bad_words": [],
    "best_of": 1,
    "detokenize": True,
    "early_stopping": False,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "logit_bias": {},
    "prompt_logprobs": None,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "use_beam_search": False,
}


def text_of(name: str, element: bytes) -> str:
    try:
        return element.decode()
    except UnicodeDecodeError as error:
        raise LlmcError(f"`{name}` is not valid UTF-8 at byte {error.start}.") from None


def prompt_input(inputs: Mapping[str, Array], names: tuple[str, ...]) -> str:
    """Which of the inputs `names` holds the prompt."""
    given = [name for name in names if name in inputs]
    if len(given) != 1:
        raise LlmcError(f"Give exactly one of {', '.join(names)}. The request has {' and '.join(given) or 'none'}.")
    return given[0]


def read_prompt(name: str, tensor: Array) -> Any:
    """One prompt, in the form that the runtime takes."""
    if name in ("input_ids", "input_embeds"):
        return tensor
    text = text_of(name, tensor.item())
    if name == "text_input":
        return text
    messages = parse_json(text, "`messages`")
    if not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
        raise LlmcError(f'`messages` is a JSON list like [{{"role": "user", "content": "Hi"}}], not {brief(messages)}.')
    return messages


def read_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    """llmc's keywords from vLLM's, whose values may arrive as strings. The runtime checks what is left."""
    values = {
        name: value if name in ("stop", "adapter", "lora_name") else _typed(value) for name, value in given.items()
    }
    if (adapter := values.pop("lora_name", None)) is not None and values.setdefault("adapter", adapter) != adapter:
        raise LlmcError("`lora_name` and `adapter` are two names for one parameter, and they differ.")
    for name, neutral in (_VLLM_NEUTRAL | {"best_of": values.get("n") or 1}).items():
        if (value := values.pop(name, None)) not in (None, neutral):
            raise LlmcError(f"`{name}` is supported only as {json.dumps(neutral)}, not {brief(value)}.")
    return values


def _typed(value: Any) -> Any:
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = None if value == "None" else json.loads(value.lower())
    # Clients in languages with one type of number write 16 as 16.0.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1 << 53 else value
