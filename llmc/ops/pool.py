"""The former name of `PickRows`."""

from llmc.ops.pick_rows import PickRows

Pool = PickRows
