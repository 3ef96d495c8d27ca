"""What the executor runs: graphs whose every node can be launched, and the weights they read."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch

from llmc.backends.cuda.gpu import Gpu
from llmc.backends.cuda.weights import load_weights
from llmc.backends.fusion import fold_into_products, use_fp8_products
from llmc.format.graph import expose_taps
from llmc.format.graph_files import load_graph
from llmc.format.manifest import Manifest
from llmc.format.options import LoadOptions
from llmc.ops import device


@dataclass(frozen=True)
class Model:
    weights: dict[str, torch.Tensor]
    graph: ir.Graph
    small_decode: ir.Graph | None = None  # a faster form for decoding a few sequences


def load_model(folder: Path, manifest: Manifest, options: LoadOptions, gpu: Gpu) -> Model:
    """`folder` is one rank's."""
    graph = load_graph(folder)
    weights = load_weights(graph, folder, gpu)
    if options.taps:
        expose_taps(graph)
    small_decode = None
    if "generate" in manifest.heads:
        small_decode = graph.clone()
        fold_into_products(small_decode)
    if manifest.dtype != "float32" and device.current().capability >= 89:
        use_fp8_products(graph)
    return Model(weights, graph, small_decode)
