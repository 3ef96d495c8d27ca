"""Packs a step's inputs into one pinned buffer, so that they reach the device in one copy."""

from itertools import cycle

import numpy as np
import torch

from llmc.backends.cuda.buckets import Shape
from llmc.backends.cuda.gpu import Gpu
from llmc.format.batch import BATCH_INPUTS, SAMPLING, Batch

_SAMPLING_WORDS = SAMPLING.itemsize // 4
_PADDING = {"adapters": -1, "logit_adapters": -1, "feedback": -1}


class Layout:
    """Where each input lies, in int32 words.

    The block tables come last and column by column, so a copy can end at the widest column in use.
    """

    def __init__(self, shape: Shape, table_width: int, tables: list[str]) -> None:
        self.shape, self.table_width, self.tables = shape, table_width, tables
        sizes = {**shape._asdict(), "sequence_edges": shape.sequences + 1}
        lengths = {name: sizes[dims[0]] for name, dims in BATCH_INPUTS.items() if len(dims) == 1}
        lengths |= {"feedback": shape.tokens, "sampling": shape.logit_count * _SAMPLING_WORDS}
        self.places: dict[str, slice] = {}
        self.table_start = 0
        for name, length in lengths.items():
            self.places[name] = slice(self.table_start, self.table_start + length)
            self.table_start += length + -length % 64
        self.words = self.table_start + table_width * len(tables) * shape.sequences


class Uploader:
    def __init__(self, gpu: Gpu, largest: Layout, depth: int) -> None:
        self._device = gpu.allocate(4 * largest.words, "A batch", "Lower max_batch_size").view(torch.int32)
        self._hosts = cycle([gpu.pinned(4 * largest.words).view(torch.int32) for _ in range(depth)])

    def views(self, layout: Layout) -> dict[str, torch.Tensor]:
        views = {name: self._device[place] for name, place in layout.places.items()}
        views["sampling"] = views["sampling"].view(-1, _SAMPLING_WORDS)
        tables = self._device[layout.table_start : layout.words]
        tables = tables.view(layout.table_width, len(layout.tables), layout.shape.sequences)
        return views | {name: tables[:, index].T for index, name in enumerate(layout.tables)}

    def upload(self, layout: Layout, batch: Batch) -> None:
        """Padding tokens belong to no sequence and write to block 0; padding sequences have no tokens."""
        host = next(self._hosts)
        words = host.numpy()
        for name, place in layout.places.items():
            values, target = getattr(batch, name), words[place]
            values = () if values is None else values.view(np.int32) if name == "sampling" else values
            target[: len(values)] = values
            target[len(values) :] = len(batch.token_ids) if name == "query_starts" else _PADDING.get(name, 0)
        count, columns = batch.block_table.shape
        end = layout.table_start + columns * len(layout.tables) * layout.shape.sequences
        tables = words[layout.table_start : end].reshape(columns, len(layout.tables), layout.shape.sequences)
        for index, name in enumerate(layout.tables):
            tables[:, index, :count] = getattr(batch, name).T
        self._device[:end].copy_(host[:end], non_blocking=True)
