"""Quantised products as explicit quantise and dequantise nodes, the form that TensorRT takes."""

from typing import Any

from llmc.core.errors import LlmcError


def explicit_product(*arguments: Any) -> Any:
    raise LlmcError("Quantised TensorRT engines are not implemented yet.")
