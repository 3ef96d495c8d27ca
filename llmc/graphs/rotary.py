"""Rotary frequencies from a config, in the spellings of transformers 4 and 5."""

import math

import numpy as np
import onnx_ir as ir

from llmc.base.errors import warn
from llmc.format.graph import batch_input, constant
from llmc.graphs.config import MAX_CONTEXT, Config
from llmc.graphs.module import Module
from llmc.ops import Rope
from llmc.weights.recipes import Array, Weight

_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


def rotary(module: Module, config: Config, head_dim: int, partial: float | None = None) -> ir.Value:
    """The angles of a step's tokens. `partial` is the default share of a head, in families that have one."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for key, value in rope.values.items():
        if isinstance(value, dict):
            rope.refuse(key, "one set of rope settings for all layers")
    kind = rope.choice("rope_type" if "rope_type" in rope.values else "type", _TYPES, "default")
    base = rope.number("rope_theta", config.number("rope_theta", 10000.0))
    owner = rope if rope.get("partial_rotary_factor") is not None else config
    share = owner.number("partial_rotary_factor", partial or 1.0, most=1.0)
    size = int(head_dim * share)
    if size < 2 or size % 2 or (partial is None and share != 1):
        owner.refuse("partial_rotary_factor", "an even part of each head" if partial else "whole, even-sized heads")
    if base <= 1:
        (rope if "rope_theta" in rope.values else config).refuse("rope_theta", "a number above 1")

    length, context = module.tracer.max_seq_len, config.rope_context
    if kind == "dynamic" and length > context:
        factor = rope.number("factor", most=1e6)
        base *= (factor * length / context - factor + 1) ** (size / max(size - 2, 1))
        warn(
            f"Dynamic rope is fixed at its base for {length} tokens, beyond max_position_embeddings "
            f"({context}). Shorter prompts change too; build with --max-seq-len {context} to keep them exact."
        )
    elif length > max(context, config.context):
        warn(f"--max-seq-len {length} is beyond the model's context of {config.context}; answers may degrade there.")

    # In float32, as upstream: at long positions its rounding is part of what the model learned.
    frequencies = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))
    key = "original_max_position_embeddings"
    scale = 1.0
    if kind == "linear":
        frequencies = frequencies / rope.number("factor")
    elif kind in ("llama3", "yarn"):
        trained = (rope if config.get(key) is None else config).size(key, context, most=MAX_CONTEXT)
        if kind == "llama3":
            frequencies = _llama3(rope, frequencies, trained)
        else:
            frequencies, scale = _yarn(rope, frequencies, base, trained, context)
    graph = module.tracer.graph
    table = constant(graph, "rope.frequencies", Weight.of(frequencies.astype(np.float32)))
    return Rope(scale)(batch_input(graph, "positions"), table)


def _stretch(frequencies: Array, factor: float, kept: Array) -> Array:
    kept = np.clip(kept, 0, 1)
    stretched: Array = frequencies * kept + frequencies / factor * (1 - kept)
    return stretched


def _llama3(rope: Config, frequencies: Array, trained: int) -> Array:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        rope.refuse("high_freq_factor", "at least low_freq_factor")
    turns = trained * frequencies / (2 * math.pi)
    return _stretch(frequencies, rope.number("factor"), (turns - low) / max(high - low, 1e-9))


def _yarn(rope: Config, frequencies: Array, base: float, trained: int, context: int) -> tuple[Array, float]:
    factor, pairs = rope.number("factor", context / trained), len(frequencies)

    def setting(key: str, fallback: float) -> float:
        return rope.number(key) if rope.get(key) else fallback

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (times * 2 * math.pi)) / math.log(base)

    def gain(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    low, high = pair_that_turns(setting("beta_fast", 32)), pair_that_turns(setting("beta_slow", 1))
    if rope.flag("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - (np.arange(pairs) - low) / (high - low or 0.001)
    scale = gain(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = gain(rope.number("mscale")) / gain(rope.number("mscale_all_dim"))
    return _stretch(frequencies, factor, kept), rope.number("attention_factor", scale)
