"""What llmc must know of a family of architectures, besides its function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.module import Module

# The endings of class names, and the head that each adds to the body.
DECODER_FORMS = {"ForCausalLM": "language", "ForSequenceClassification": "score", "Model": "none"}


@dataclass(frozen=True)
class Family:
    name: str  # how its class names start
    model_types: tuple[str, ...]
    body: Callable[[Module, Config], Value]  # token ids to the state after the final norm
    defaults: Mapping[str, Any]  # upstream's values for absent config keys
    forms: Mapping[str, str]
    prefixes: tuple[str, ...] = ("model", "")  # where the body's tensors may lie; the first is the usual place
    embedding: str = "embed_tokens"
    language_head: str = "lm_head"
    logit_cap: str | None = None  # the config key of a soft cap on the logits
    section: str | None = None  # the part of a larger config that describes the body
    unused: tuple[str, ...] = ()  # starts of tensor names that no head reads
