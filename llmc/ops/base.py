"""What an op is: a frozen dataclass whose fields are its ONNX attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import onnx_ir as ir

from llmc.base.errors import LlmcError
from llmc.format.graph import DOMAIN, graph_of
from llmc.ops.emitter import Lowering

if TYPE_CHECKING:
    from torch import Tensor

Launch = Callable[..., None]  # takes what `Op.launch` takes

_OPS: dict[str, type[Op]] = {}


class Spec(NamedTuple):
    """A tensor's type. Shape rules only copy symbolic sizes, so those may be of any kind."""

    shape: tuple[Any, ...]
    dtype: ir.DataType

    @staticmethod
    def of(value: ir.Value) -> Spec:
        assert value.shape is not None and value.dtype is not None
        sizes = (size if isinstance(size, int) else size.value for size in value.shape)
        return Spec(tuple(sizes), value.dtype)


@dataclass(frozen=True)
class Op:
    """Every method takes the op's inputs in order, with None for an absent one."""

    in_place: ClassVar[dict[int, int]] = {}  # output index to the input whose memory it is
    op_type: ClassVar[str]  # its name in stored graphs, which never changes

    def __init_subclass__(cls, stored_as: str = "") -> None:
        cls.op_type = stored_as or cls.__name__
        _OPS[cls.op_type] = cls

    def infer(self, *inputs: Any, **_: Any) -> list[Spec]:
        """The outputs' types, from the inputs' `Spec`s."""
        raise NotImplementedError

    def lower(self, b: Lowering, *inputs: Any, **_: Any) -> Sequence[ir.Value]:
        """The same computation in standard ONNX."""
        raise NotImplementedError

    def scratch_bytes(self, *inputs: Any, **_: Any) -> int:
        """Enough scratch memory for `launch` on inputs no larger than these `Spec`s."""
        return 0

    def launch(self, outputs: Sequence[Tensor], scratch: Tensor, *inputs: Any, **_: Any) -> None:
        """Queue the work on torch's current stream, without allocating or synchronising.

        Activations may be column slices of a wider tensor. Outputs are contiguous.
        """
        raise NotImplementedError

    def candidates(self, queries: int, *inputs: Any, **_: Any) -> dict[str, Launch]:
        """Other ways to do what `launch` does on these tensors, which are timed against it at load.

        No sequence of the step has more than `queries` new tokens.
        """
        return {}

    def node(self, *inputs: ir.Value | None, before: ir.Node | None = None) -> ir.Node:
        """Add this op to its inputs' graph, at the end or before a node."""
        given = list(inputs)
        while given[-1] is None:
            given.pop()
        specs = self.infer(*(value and Spec.of(value) for value in given))
        outputs = [ir.val(None, spec.dtype, spec.shape) for spec in specs]
        attributes = {name: list(v) if isinstance(v, tuple) else v for name, v in asdict(self).items()}
        node = ir.node(self.op_type, given, attributes, domain=DOMAIN, outputs=outputs)
        node.meta["op"] = self
        assert given[0] is not None
        if before is None:
            graph_of(given[0]).append(node)
        else:
            before.prepend(node)
        return node

    def __call__(self, *inputs: ir.Value | None, before: ir.Node | None = None) -> ir.Value:
        """Like `node`, for the first output alone."""
        return self.node(*inputs, before=before).outputs[0]


def op_of(node: ir.Node) -> Op:
    if "op" not in node.meta:
        values = {name: attribute.value for name, attribute in node.attributes.items()}
        try:
            node.meta["op"] = _OPS[node.op_type](**values)
        except (KeyError, TypeError):
            raise LlmcError(f"This llmc does not know the op of {node.name}. Upgrade llmc.") from None
    op: Op = node.meta["op"]
    return op
