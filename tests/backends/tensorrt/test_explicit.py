"""Quantised products as TensorRT is given them: its builder takes each, and each computes the float64 formula."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

from llmc.backends.tensorrt.builder import build_engine
from llmc.backends.tensorrt.library import installed
from llmc.format.graph import new_graph
from llmc.format.graph_files import as_model
from llmc.ops import Linear
from llmc.ops.linear.explicit import SIGN_BITS
from llmc.ops.lowering import lower
from llmc.weights.recipes import FLOAT8
from tests.backends.tensorrt.stand_in import StandIn
from tests.ops.cases import CASES, matrix, noise
from tests.ops.formulas import linear
from tests.support.ops import assert_close, rounded, to_torch, widened

NAMES = ["linear-fp8-5", "linear-int8-5", "linear-int4-5", "linear-int4-order", "linear-int8-zero"]


def product(op, arrays, path):
    graph, given = new_graph(), {f"input_{index}": x for index, x in enumerate(arrays) if x is not None}
    values = {name: ir.val(name, ir.DataType.from_numpy(x.dtype), x.shape) for name, x in given.items()}
    graph.inputs.extend(values.values())
    graph.outputs.append(op(*(values.get(f"input_{index}") for index in range(len(arrays)))))
    graph.outputs[0].name = "y"
    lower(graph, "tensorrt")
    ir.save(as_model(graph), path)
    assert build_engine(installed("tensorrt-rtx"), path, [], [89], [], tf32=False)
    if op.format in SIGN_BITS:
        given["input_1"] = given["input_1"] ^ SIGN_BITS[op.format]
    inputs = {name: to_torch(x) for name, x in given.items()}
    y = torch.empty(len(arrays[0]), len(arrays[1]), dtype=inputs["input_0"].dtype)
    StandIn(path, [{}]).run(inputs, {"y": y}, {}, None)
    return y.double().numpy()


@pytest.mark.parametrize(("dtype", "scales"), [("float32", "float32"), ("float32", "float16"), ("float16", "float16")])
@pytest.mark.parametrize("name", NAMES)
def test_weight_only(tmp_path, name, dtype, scales):
    op, arrays = CASES[name]
    arrays = [*rounded(arrays[:3], dtype), *rounded(arrays[3:], scales)]
    assert_close(product(op, arrays, tmp_path / "piece.onnx"), linear(op, *widened(arrays))[0], dtype)


def test_fp8_products_round_each_token_with_its_own_scale(tmp_path):
    op = Linear("fp8", round_input=1)
    sizes = np.array([[1e-2], [1.0], [0.0], [300.0]])
    x, *weights = arrays = rounded([noise(4, 96) * sizes, *matrix("fp8", 32, 96)], "float16")
    scale = np.maximum(np.abs(x).max(axis=1, keepdims=True).astype(np.float32), 1e-12) / np.float32(448)
    (expected,) = linear(op, (x / scale).astype(FLOAT8).astype(np.float64) * scale, *widened(weights))
    for actual, wanted in zip(product(op, arrays, tmp_path / "piece.onnx"), expected, strict=True):
        assert_close(actual, wanted, "float16")
