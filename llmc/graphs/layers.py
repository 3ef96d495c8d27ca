"""The layers that architectures share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx_ir import Value

from llmc.base.errors import LlmcError
from llmc.format.graph import add_output, batch_input, graph_input, width
from llmc.graphs.config import MAX_CONTEXT, Config
from llmc.graphs.module import Module
from llmc.ops import Activation, Add, Attention, PagedAttention

add = Add()

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
}


@dataclass(frozen=True)
class Heads:
    count: int
    kv: int
    dim: int

    @staticmethod
    def read(config: Config) -> Heads:
        count = config.size("num_attention_heads", most=1024)
        kv = config.size("num_key_value_heads", count)
        if count % kv or count > 128 * kv:
            config.refuse("num_key_value_heads", f"a divisor of num_attention_heads ({count}), in groups of up to 128")
        dim = config.size("head_dim", max(config.hidden // count, 1))
        if dim > 256 or dim % 2:
            raise LlmcError(f"{config.where} gives heads of size {dim} (`head_dim`); llmc needs an even size to 256.")
        return Heads(count, kv, dim)


def activation(config: Config, key: str = "hidden_act") -> Activation:
    return Activation(_ACTIVATIONS[config.choice(key, _ACTIVATIONS)])


def windows(config: Config, slides: Callable[[int], bool]) -> list[int]:
    """Each layer's window, or 0. `layer_types` says which layers have one, and `slides` where it is absent."""
    sliding = [slides(index) for index in range(config.layers)]
    if config.get("layer_types") is not None:
        types = config.per_layer("layer_types")
        sliding = [
            types.choice(key, ("full_attention", "sliding_attention")) != "full_attention" for key in types.values
        ]
    return [config.size("sliding_window", most=MAX_CONTEXT) if slid else 0 for slid in sliding]


def qkv(module: Module, x: Value, heads: Heads, bias: bool, interleaved: bool = False) -> list[Value]:
    """Separate projections. Rope that pairs neighbouring elements is undone by reordering q's and k's rows."""
    outputs = []
    for name, count in (("q_proj", heads.count), ("k_proj", heads.kv), ("v_proj", heads.kv)):
        projection = module[name].projection(count * heads.dim, width(x), "column", bias)
        if interleaved and name != "v_proj":
            rows = np.arange(count * heads.dim).reshape(count, -1, 2)
            projection = projection.restore_rows(rows.transpose(0, 2, 1).reshape(-1), ":halves")
        outputs.append(projection(x))
    return outputs


def grouped_qkv(module: Module, x: Value, heads: Heads, bias: bool) -> list[Value]:
    """One projection that holds, for each KV head in turn, its query heads, its key and its value."""
    whole = module.projection((heads.count + 2 * heads.kv) * heads.dim, width(x), "column", bias)
    rows = np.arange(whole.matrix.outputs).reshape(heads.kv, -1, heads.dim)
    parts = {":q": rows[:, :-2], ":k": rows[:, -2], ":v": rows[:, -1]}
    return [whole.take_rows(index.reshape(-1), suffix)(x) for suffix, index in parts.items()]


def attend(
    module: Module,
    q: Value,
    k: Value,
    v: Value,
    heads: Heads,
    angles: Value,
    *,
    window: int = 0,
    softcap: float = 0.0,
    scale: float | None = None,
    causal: bool = True,
) -> Value:
    """Attention with rope. Causal attention gets a cache of its own."""
    tracer, graph = module.tracer, module.tracer.graph
    settings = (heads.count, heads.kv, heads.dim, scale or heads.dim**-0.5, window, softcap)
    if not causal:
        return Attention(*settings)(q, k, v, angles, batch_input(graph, "query_starts"))
    shape = ("blocks", 2, heads.kv, tracer.block_size, heads.dim)
    cache = graph_input(graph, f"cache.{module.name}", tracer.onnx_dtype, shape)
    batch = [batch_input(graph, name) for name in ("query_starts", "context_lens", "block_table", "slots")]
    mixed, updated = PagedAttention(*settings).node(q, k, v, angles, cache, *batch).outputs
    add_output(updated, f"updated_cache.{module.name}")
    return mixed


def gated_mlp(
    module: Module,
    x: Value,
    inner: int,
    function: Activation,
    bias: bool = False,
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> Value:
    gate, up, down = (module[name] for name in names)
    gated = function(gate.linear(x, inner, "column", bias), up.linear(x, inner, "column", bias))
    return down.linear(gated, width(x), "row", bias)
