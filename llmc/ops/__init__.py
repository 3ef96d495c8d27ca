"""The closed set of ops. Each has one shape rule, one lowering to ONNX and one GPU launch."""

from llmc.ops.activation import Activation
from llmc.ops.add import Add
from llmc.ops.attention import Attention, PagedAttention
from llmc.ops.base import Op, Spec, op_of
from llmc.ops.collective import Collective
from llmc.ops.embed import Embed
from llmc.ops.experts import Experts
from llmc.ops.linear import Linear
from llmc.ops.lora import Lora
from llmc.ops.norm import AddNorm, Norm
from llmc.ops.pick_rows import PickRows
from llmc.ops.rope import Rope
from llmc.ops.scale import Scale
from llmc.ops.split import Split

__all__ = [
    "Activation",
    "Add",
    "AddNorm",
    "Attention",
    "Collective",
    "Embed",
    "Experts",
    "Linear",
    "Lora",
    "Norm",
    "Op",
    "PagedAttention",
    "PickRows",
    "Rope",
    "Scale",
    "Spec",
    "Split",
    "op_of",
]
