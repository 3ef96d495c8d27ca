"""Turns each op into the arguments of its kernels, and notes the bounds that they rely on."""

from collections.abc import Mapping
from functools import singledispatchmethod
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from llmc.backends.cpu.bounds import BLOCK_TOKENS, Between, Bound, Embeddable, Sequences
from llmc.backends.cpu.library import CODES, Struct, size_of, struct
from llmc.backends.cpu.memory import Memory
from llmc.backends.cpu.panels import Panels
from llmc.backends.cpu.weights import LoadedWeights
from llmc.backends.steps import Launch
from llmc.base.errors import LlmcError
from llmc.ops import Activation, Add, AddNorm, Attention, Embed, Lora, Norm, Op, PagedAttention, Rope, Spec
from llmc.ops.experts import Experts
from llmc.ops.linear.fused import FusedLinear
from llmc.ops.pick_rows import PickRows
from llmc.ops.scale import Scale
from llmc.weights.recipes import FLOAT8, Array, Weight

_MAX_HEAD_DIM, _MAX_EXPERTS = 256, 1024  # what the kernels have room for
_SHELF_SIZE = 1 << 14  # mixtures of single spans, 17 MiB; beyond that attention does not split its keys

Arguments = list[Struct]  # one for each kernel that an op runs


class Binder:
    """Each op's method takes its first output and then its inputs, which are arrays or `Weight`s."""

    def __init__(self, weights: LoadedWeights, counters: Mapping[str, Array], memory: Memory) -> None:
        """`counters` is where the kernels find each symbolic size."""
        self.bounds: dict[Bound, None] = {}  # a set that keeps its order
        self._weights, self._counters, self._memory = weights, counters, memory
        self._scratches: dict[tuple[str, tuple[int, ...]], Array] = {}

    def bind(self, launch: Launch) -> Arguments:
        self._launch, self._node = launch, launch.node
        self._count = self.counter(Spec.of(launch.node.outputs[0]).shape[0])
        arguments: Arguments = self._bind(launch.op, launch.outputs[0], *launch.inputs)
        return arguments

    def counter(self, size: int | str) -> Array:
        return self._counters[size] if isinstance(size, str) else np.array([size], np.int64)

    @singledispatchmethod
    def _bind(self, op: Op, out: Array, *inputs: Any) -> Arguments:
        raise LlmcError(f"The cpu target has no kernel for {op.op_type}. Build with --target ort-cpu.")

    @_bind.register
    def _embed(self, op: Embed, out: Array, tokens: Array, embeds: Array, *table: Any) -> Arguments:
        self.bounds[Embeddable(self._name(0), self._name(1))] = None
        fields = {
            "table": self._weights.panels[self._node][0].struct(),
            "entries": table[0].shape[0],
            "first": op.first,
            "scale": op.scale,
            "embeds_scale": op.embeds_scale,
        }
        return [struct("Embed", **self._rows(out=out, embeds=embeds), tokens=tokens, **fields)]

    @_bind.register
    def _linear(self, op: FusedLinear, out: Array, x: Array, *rest: Any) -> Arguments:
        _, bias, *_, norm_weight, norm_bias, residual = rest + (None,) * (8 - len(rest))
        (panels,) = self._weights.panels[self._node]
        fields = {
            **self._rows(residual=residual),
            "bias": self._weights.floats(bias, panels.arrangement),
            "norm": self._normaliser(op.norm, op.eps, norm_weight, norm_bias),
            "function": CODES[op.function],
            "cap": op.cap,
            "factor": op.factor,
        }
        return [self._product(out, x, panels, **fields)]

    def _product(self, out: Array, x: Array, panels: Panels, **fields: Any) -> Struct:
        scratch = {
            "normed": self._scratch("normed", x.shape),
            "sorted": self._scratch("sorted", (len(x), panels.columns)),
            "codes": self._scratch("codes", (len(x), panels.columns), np.int8),
            "summaries": self._structs("Summary", len(x) * panels.groups),
        }
        return struct("Product", **self._rows(out=out, x=x), weights=panels.struct(), **scratch, **fields)

    @_bind.register
    def _experts(self, op: Experts, out: Array, x: Array, logits: Array, *parts: Any) -> Arguments:
        experts, choices = logits.shape[1], len(x) * op.top_k
        if not op.top_k <= experts <= _MAX_EXPERTS:
            raise LlmcError(f"{self._node.name} cannot choose {op.top_k} of {experts} experts.")
        up, down = self._weights.panels[self._node]
        outer = self._scratch("outer", (choices, x.shape[1]))  # the experts' inputs, and then their answers
        inner = self._scratch("inner", (choices, up.arrangement.outputs))
        fields = {
            "up": self._product(inner, outer, up, function=CODES[op.function], factor=1),
            "down": self._product(outer, inner, down, factor=1),
            "top_k": op.top_k,
            "normalize": op.normalize,
            "chosen": self._scratch("chosen", (choices,), np.int32),
            "places": self._scratch("places", (choices,), np.int32),
            "shares": self._scratch("shares", (choices,)),
            "blocks": self._structs("Block", choices),
        }
        return [struct("Experts", **self._rows(out=out, x=x, logits=logits), **fields)]

    @_bind.register
    def _norm(self, op: Norm, out: Array, x: Array, *weights: Any) -> Arguments:
        norm = self._normaliser(op.kind, op.eps, *weights)
        return [struct("Norm", **self._rows(out=out, x=x), norm=norm)]

    @_bind.register
    def _add_norm(self, op: AddNorm, out: Array, x: Array, residual: Array, *weights: Any) -> Arguments:
        rows = self._rows(out=out, total=self._launch.outputs[1], x=x, residual=residual)
        return [struct("Norm", **rows, norm=self._normaliser(op.kind, op.eps, *weights))]

    def _normaliser(self, kind: str, eps: float, weight: Any, bias: Any = None) -> Struct | None:
        if weight is None:
            return None
        floats = {"weight": self._weights.floats(weight), "bias": self._weights.floats(bias)}
        return struct("Normaliser", **floats, width=weight.shape[0], centred=kind == "layer", eps=eps)

    @_bind.register
    def _activation(self, op: Activation, out: Array, x: Array, up: Any = None) -> Arguments:
        rows = self._rows(out=out, x=x, factor=up)
        return [struct("Elementwise", **rows, function=CODES[op.function], cap=op.cap, scale=1)]

    @_bind.register
    def _add(self, op: Add, out: Array, x: Array, y: Array) -> Arguments:
        return [struct("Elementwise", **self._rows(out=out, x=x, addend=y), scale=1)]

    @_bind.register
    def _scale(self, op: Scale, out: Array, x: Array) -> Arguments:
        return [struct("Elementwise", **self._rows(out=out, x=x), scale=op.factor)]

    @_bind.register
    def _pick_rows(self, op: PickRows, out: Array, x: Array, rows: Array) -> Arguments:
        self.bounds[Between(self._name(1), 0, self._shape(0)[0])] = None
        return [struct("PickRows", **self._rows(out=out, x=x), rows=rows)]

    @_bind.register
    def _rope(self, op: Rope, out: Array, positions: Array, frequencies: Weight) -> Arguments:
        fields = {"positions": positions, "frequencies": self._weights.floats(frequencies)}
        return [struct("Rope", **self._rows(out=out), **fields, scale=op.scale)]

    @_bind.register
    def _lora(self, op: Lora, y: Array, *given: Any) -> Arguments:
        _, x, adapters, down, *ups = given
        slots, ranks, inputs = down.shape
        if adapters is not None:
            self.bounds[Between(self._name(2), -1, slots)] = None
        low = self._scratch("low", (len(y), ranks))
        source = {"tokens": x, "first": op.first} if x.dtype == np.int32 else self._rows(x=x)
        fields = {"adapters": adapters, "matrices": self._weights.floats(down), "inputs": inputs}
        calls = [struct("LoraDown", **self._rows(out=low), **source, **fields)]
        edges = np.cumsum([up.shape[2] for up in ups])[:-1]
        for up, own, part in zip(ups, np.hsplit(low, len(ups)), np.hsplit(y, edges), strict=True):
            rows = self._rows(out=part, x=own)
            calls.append(struct("LoraUp", **rows, adapters=adapters, matrices=self._weights.floats(up)))
        return calls

    @_bind.register
    def _bidirectional(self, op: Attention, out: Array, *inputs: Any) -> Arguments:
        q, k, v, angles, starts = inputs
        self.bounds[Sequences(self._shape(0)[0], self._name(4))] = None
        blocks = len(q) // BLOCK_TOKENS + len(starts)
        fields = {
            **self._rows(out=out, q=q, k=k, v=v, angles=angles),
            "cache": self._scratch("cache", (blocks, 2 * BLOCK_TOKENS * k.shape[1])),
            "places": self._scratch("places", (len(q),), np.int32),
            "query_starts": starts,
            "edges": self.counter(self._shape(4)[0]),
        }
        return [self._attention(op, len(q), **fields)]

    @_bind.register
    def _paged(self, op: PagedAttention, out: Array, *inputs: Any) -> Arguments:
        q, k, v, angles, cache, starts, lengths, table, places = inputs
        if cache.shape[1:] != (2, op.kv_heads, BLOCK_TOKENS, op.head_dim):
            raise LlmcError(f"The cpu target needs cache blocks of {BLOCK_TOKENS}. Build the engine again.")
        self.bounds[Sequences(self._shape(0)[0], self._name(5), self._name(6), self._name(7))] = None
        self.bounds[Between(self._name(7), 0, len(cache))] = None
        self.bounds[Between(self._name(8), 0, len(cache) * BLOCK_TOKENS)] = None
        fields = {
            **self._rows(out=out, q=q, k=k, v=v, angles=angles),
            "cache": cache,
            "fp8": cache.dtype == FLOAT8,
            "k_scale": op.k_scale,
            "v_scale": op.v_scale,
            "places": places,
            "query_starts": starts,
            "edges": self.counter(self._shape(5)[0]),
            "context_lens": lengths,
            "block_table": table,
            "table_width": self.counter(self._shape(7)[1]),
        }
        return [self._attention(op, len(q), **fields)]

    def _attention(self, op: Attention | PagedAttention, tokens: int, **fields: Any) -> Struct:
        if op.head_dim > _MAX_HEAD_DIM:
            raise LlmcError(f"The cpu target takes heads of up to {_MAX_HEAD_DIM}, not {op.head_dim}.")
        settings = ("heads", "kv_heads", "head_dim", "window", "scale", "softcap")
        fields |= {name: getattr(op, name) for name in settings}
        fields["queries"] = self._structs("Queries", tokens * op.heads + _SHELF_SIZE)
        fields["shelf"] = self._structs("Mixture", _SHELF_SIZE)
        return struct("Attention", **fields, shelf_size=_SHELF_SIZE)

    def _name(self, index: int) -> str:
        """Of an input of the node at hand."""
        value = self._node.inputs[index]
        assert value is not None
        return str(value.name)

    def _shape(self, index: int) -> tuple[Any, ...]:
        value = self._node.inputs[index]
        assert value is not None
        return Spec.of(value).shape

    def _rows(self, **arrays: Array | None) -> dict[str, Struct]:
        """Each counts as many rows as the node's output."""
        rows = {}
        for name, array in arrays.items():
            if array is not None:
                width, stride = array.shape[1], array.strides[0] // array.itemsize
                rows[name] = struct("Rows", data=array, count=self._count, width=width, stride=stride)
        return rows

    def _scratch(self, purpose: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Array:
        """Shared by all nodes that want as much for the same purpose."""
        if (purpose, shape) not in self._scratches:
            self._scratches[purpose, shape] = self._memory.zeros(shape, dtype)
        return self._scratches[purpose, shape]

    def _structs(self, kind: str, count: int) -> Array:
        return self._scratch(kind, (count, size_of(kind)), np.uint8)
