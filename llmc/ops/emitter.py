"""What an op's `lower` writes its ONNX nodes with."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

T = TypeVar("T")


class Lowering:
    """Emits nodes, as in `b.Gather(table, ids, axis=0)`. Integers and lists become int64 constants."""

    def __init__(self, graph: ir.Graph, dialect: str) -> None:
        self.graph = graph
        self.dialect = dialect  # "onnxruntime" or "tensorrt": they differ on quantised weights
        self.source: ir.Node  # the node being lowered
        self._emitted = 0
        self._shared: dict[Hashable, Any] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return partial(self._emit, op_type)

    def _emit(
        self, op_type: str, *inputs: Any, outputs: int = 1, domain: str = "", **attributes: Any,
    ) -> Any:  # fmt: skip
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        while values and values[-1] is None:  # TensorRT's parser takes an empty name for a missing tensor
            values.pop()
        self._emitted += 1
        name = f"{self.source.name}/{op_type}_{self._emitted}"
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=name)
        self.graph.opset_imports.setdefault(domain, 1)
        self.source.prepend(node)
        return node.outputs[0] if outputs == 1 else node.outputs

    def constant(self, value: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
        assert dtype is not None
        array = np.asarray(value).astype(dtype.numpy())
        key = (dtype, array.shape, array.tobytes())
        return self.shared(key, lambda: self.Constant(value=ir.tensor(array)))

    def cast(self, value: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        if value.dtype != dtype:
            value = self.Cast(value, to=dtype)
            value.dtype = dtype
        return value

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` emits, emitted once for the whole graph."""
        if key not in self._shared:
            self._shared[key] = make()
        result: T = self._shared[key]
        return result
