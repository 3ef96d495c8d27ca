"""Rewrites made at load, for the device at hand. They match ops, so every architecture gets them."""

from dataclasses import replace as changed

import onnx_ir as ir

from llmc.format.graph import inputs, prune, replace, sole_consumer, width
from llmc.ops import Activation, Add, AddNorm, Linear, Norm, Scale, Split, op_of
from llmc.ops.linear.fused import FusedLinear, ScaledLinear
from llmc.ops.pick_rows import PickRows


def fold_into_products(graph: ir.Graph) -> None:
    """For decoding a few tokens on a GPU. Every token is then a logit row, and no hidden state is wanted."""
    for value in [value for value in graph.outputs if value.name in ("hidden", "scores")]:
        graph.outputs.remove(value)
    for node in graph:
        if isinstance(op_of(node), PickRows):
            node.outputs[0].replace_all_uses_with(inputs(node)[0])
    fold_neighbours(graph)


def fold_neighbours(graph: ir.Graph) -> None:
    """Each product takes in the norm before it, and the activation, the scale and the sum after it."""
    for node in list(graph):
        op = op_of(node)
        if isinstance(op, AddNorm) and _ends_a_product(inputs(node)[0]):
            x, residual, *weights = inputs(node)
            total = Add()(residual, x, before=node)
            replace(node.outputs, [Norm(op.kind, op.eps)(total, *weights, before=node), total])
    prune(graph)
    for node in list(graph):
        if isinstance(op := op_of(node), Linear):
            _fold(node, FusedLinear(op.format, round_input=op.round_input))
    prune(graph)


def _sole_producer(value: ir.Value) -> object:
    """The op that makes a value which only one node reads."""
    node = value.producer()
    return op_of(node) if node is not None and sole_consumer(value) is not None else None


def _ends_a_product(value: ir.Value) -> bool:
    maker, node = _sole_producer(value), value.producer()
    if node is not None and isinstance(maker, Scale):
        maker = _sole_producer(inputs(node)[0])
    return isinstance(maker, Linear)


def _is_whole_norm(node: ir.Node) -> bool:
    return node.op_type == "Norm" and width(inputs(node)[0]) == width(inputs(node)[1])


def _fold(linear: ir.Node, op: FusedLinear) -> None:
    x, weights = inputs(linear)[0], [*linear.inputs[1:], None, None, None, None][:5]
    norm_weights: list[ir.Value | None] = [None, None]
    norm, source = _sole_producer(x), x.producer()
    if isinstance(norm, Norm) and source is not None and _is_whole_norm(source):
        x, norm_weights = inputs(source)[0], [*source.inputs[1:], None][:2]
        op = changed(op, norm=norm.kind, eps=norm.eps)

    last, op = _activation_after(linear, op)
    after = sole_consumer(last.outputs[0])
    if after is not None and isinstance(scale := op_of(after), Scale):
        last, op = after, changed(op, factor=scale.factor)
        after = sole_consumer(last.outputs[0])
    residual = None
    if after is not None and isinstance(op_of(after), Add):
        product = last.outputs[0]
        (residual,) = [value for value in inputs(after) if value is not product]
        last = after
    replace(last.outputs, [op(x, *weights, *norm_weights, residual, before=last)])


def _activation_after(linear: ir.Node, op: FusedLinear) -> tuple[ir.Node, FusedLinear]:
    """The activation's node and the op that includes it, or else what was given."""
    after, operands = sole_consumer(linear.outputs[0]), list(linear.outputs)
    if after is not None and isinstance(op_of(after), Split):
        operands = list(after.outputs)
        after = sole_consumer(operands[0])
    if (
        after is None
        or inputs(after) != operands
        or any(sole_consumer(value) is None for value in operands)
    ):
        return linear, op
    if not isinstance(function := op_of(after), Activation):
        return linear, op
    return after, changed(op, function=function.function, cap=function.cap, gated=len(operands) - 1)


def use_fp8_products(graph: ir.Graph) -> None:
    """Move FP8 matrices onto tensor cores. The norm or activation before each rounds its input."""
    for node in list(graph):
        op = op_of(node)
        if not (isinstance(op, Linear) and op.format == "fp8" and op.round_input):
            continue
        x = inputs(node)[0]
        if width(x) % 16 or width(node.outputs[0]) % 16:
            continue
        scale = node.inputs[3]
        if scale is None or width(scale) > 1:  # the library takes a scale for each row, and none for blocks
            continue
        maker, source = _sole_producer(x), x.producer()
        if source and maker and (isinstance(maker, AddNorm | Activation) or _is_whole_norm(source)):
            rounding = changed(op_of(source), fp8=1)  # type: ignore[call-arg]
            rounded = rounding.node(*source.inputs, before=source).outputs
            replace(source.outputs[1:], rounded[2:])
        else:
            rounded = Activation("identity", fp8=1).node(x, before=node).outputs
        assert x.dtype is not None
        replace(node.outputs, [ScaledLinear(int(x.dtype))(*rounded[:2], *node.inputs[1:], before=node)])
    prune(graph)
