"""Gives sliding layers a block table of their own, so that they can free what full layers must keep."""

import onnx_ir as ir

from llmc.format.batch import CACHE_GROUPS
from llmc.format.graph import batch_input
from llmc.format.signature import Signature
from llmc.ops import Spec


def group_caches(graph: ir.Graph) -> None:
    """Where all layers slide, or none, one group is enough."""
    caches = Signature.of(graph).caches.values()
    sliding = [cache.value for cache in caches if cache.window]
    if len(sliding) == len(caches):
        return
    names = CACHE_GROUPS[1]
    for cache in sliding:
        for node in cache.consumers():
            cache.shape = node.outputs[1].shape = ir.Shape([names.blocks, *Spec.of(cache).shape[1:]])
            for index, name in enumerate((names.table, names.slots), start=len(node.inputs) - 2):
                node.replace_input_with(index, batch_input(graph, name))
