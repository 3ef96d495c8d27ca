"""Which ops are plugins, and how their attributes travel: in ONNX nodes, and as TensorRT's plugin fields."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from llmc.base.errors import LlmcError
from llmc.format.graph import inputs
from llmc.ops import AddNorm, Attention, Norm, Op, PagedAttention, op_of

PLUGIN_OPS = (PagedAttention, Attention, AddNorm, Norm)
NAMESPACE = "llmc"
VERSION = "1"
ONNX_DOMAIN = "trt.plugins"


def plugin_name(kind: type[Op]) -> str:
    """Prefixed, because the parser prefers its own op to a plugin of the same name."""
    return f"Llmc{kind.__name__}"


def attributes(kind: type[Op]) -> list[dataclasses.Field[Any]]:
    # only the cuda target sets that
    return [field for field in dataclasses.fields(kind) if field.name != "fp8"]


def make_plugin_node(node: ir.Node) -> None:
    """Respell an op's node so that TensorRT's parser finds its plugin."""
    op = op_of(node)
    node.domain, node.op_type = ONNX_DOMAIN, plugin_name(type(op))
    present = inputs(node)
    node.resize_inputs(len(present))
    for index, given in enumerate(present):
        node.replace_input_with(index, given)
    values = {field.name: getattr(op, field.name) for field in attributes(type(op))}
    node.attributes.clear()
    for name, value in {**values, "plugin_namespace": NAMESPACE, "plugin_version": VERSION}.items():
        node.attributes[name] = ir.convenience.convert_attribute(name, value)


def plugin_field(trt: Any, field: dataclasses.Field[Any], value: Any) -> Any:
    """TensorRT converts nothing, so the array must be of exactly the declared type."""
    types = trt.PluginFieldType
    if field.type == "str":
        return trt.PluginField(field.name, np.frombuffer(f"{value}\0".encode(), np.uint8), types.CHAR)
    if field.type == "int":
        return trt.PluginField(field.name, np.array([value], np.int32), types.INT32)
    return trt.PluginField(field.name, np.array([value], np.float32), types.FLOAT32)


def read_op(kind: type[Op], plugin_fields: Iterable[Any]) -> Op:
    """Integers arrive as 32 or 64 bits by the parser's version, and text may end in NUL."""
    given = {field.name: field.data for field in plugin_fields if field.size}
    values: dict[str, Any] = {}
    for field in attributes(kind):
        if field.name in given and field.type == "str":
            values[field.name] = given[field.name].tobytes().rstrip(b"\0").decode()
        elif field.name in given:
            values[field.name] = given[field.name].item()
        elif field.default is dataclasses.MISSING:
            raise LlmcError(f"The plugin {plugin_name(kind)} needs the attribute `{field.name}`.")
    if values.get("kind", "rms") not in ("rms", "layer"):
        raise LlmcError(f"The `kind` of {plugin_name(kind)} must be rms or layer, not {values['kind']!r}.")
    return kind(**values)
