"""Lays an adapter out for a graph's slots."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

from llmc.base.errors import LlmcError
from llmc.lora.adapter import Adapter, finite, read_adapter, table_checksums
from llmc.lora.sites import Slots
from llmc.weights.recipes import DTYPES, Array


def slot_contents(graph: ir.Graph, folder: Path) -> Iterator[tuple[str, Array]]:
    """For each `adapter.` input of the graph, its name and what one slot of it is to hold, in float32.

    A bad adapter is refused by the call itself, and in the same words on every rank.
    """
    slots, adapter = Slots.of(graph), read_adapter(folder)
    inputs = {str(value.name): value for value in graph.inputs if str(value.name).startswith("adapter.")}
    dtype = next((value.dtype.numpy() for value in inputs.values() if value.dtype), DTYPES["float32"])
    homes = {part.module: (site, part.shape) for site in slots.sites for part in site.parts}
    shapes = {module: shape for module, (_, shape) in homes.items()}
    head = _check_saved(adapter, slots, shapes, dtype)
    changes = {}
    for module, pair in adapter.fit(shapes).items():
        site = homes[module][0]
        if pair.rank > site.rank:
            raise LlmcError(
                f"The adapter {folder} has rank {pair.rank} at {pair.module}, and this engine's slots hold rank "
                f"{site.rank}. Build it with --adapter-rank {pair.rank}, or merge the adapter with --lora."
            )
        changes[module] = pair.read(dtype, site.embed_scale or 1.0)
    if head is not None and slots.head and (base := graph.initializers.get(slots.head[1])) and base.const_value:
        # A head has few rows, so its whole difference from the engine's own fits a slot.
        changes[slots.head[0]] = np.eye(len(head)), head - base.const_value.numpy().astype(np.float32)
    sites = [site for site in slots.sites if site.shapes().keys() <= inputs.keys()]
    return (item for site in sites for item in site.arrange(changes).items())


def _check_saved(adapter: Adapter, slots: Slots, shapes: dict[str, tuple[int, int]], dtype: np.dtype) -> Array | None:
    """Refuse the whole tensors that a slot cannot stand in for, and return a classifier's new head."""
    head = None
    for name, weight in adapter.saved.items():
        module = name.removesuffix(".weight")
        if adapter.is_for_decoder(name, list(shapes)):
            continue
        if slots.head and module == slots.head[0] and weight.shape == shapes[module] and module not in adapter.factors:
            head = finite(name, weight, dtype)
            continue
        change = f"replaces {name}"
        if module in shapes and weight.shape != shapes[module]:
            added = name in slots.tables and weight.shape[1:] == shapes[module][1:]
            change = f"{'changes the vocabulary' if added else 'does not fit'}: its {name} has the shape "
            change += f"{list(weight.shape)}, and this engine's {list(shapes[module])}"
        elif name in slots.tables and set(table_checksums(weight)) & set(slots.tables[name]):
            continue  # PEFT saves an unchanged copy of each table that it adapts
        raise LlmcError(f"The adapter {adapter.folder} {change}. A slot cannot hold that: merge it with --lora.")
    return head
