"""What an architecture is written with.

A package registers its `Family` as an `llmc.architectures` entry point.
"""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.experts import experts
from llmc.graphs.family import Family
from llmc.graphs.layers import Heads, activation, add, attend, gated_mlp, qkv, scale, stacked, windows
from llmc.graphs.module import Module
from llmc.graphs.rotary import rotary

__all__ = [
    "Config",
    "Family",
    "Heads",
    "Module",
    "Value",
    "activation",
    "add",
    "attend",
    "experts",
    "gated_mlp",
    "qkv",
    "rotary",
    "scale",
    "stacked",
    "windows",
]
