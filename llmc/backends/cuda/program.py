"""The former names of what `calls.py` holds."""

from collections.abc import Callable

from llmc.backends.arena import sized
from llmc.backends.cuda.calls import PlacedGraph as Program

Step = Callable[[], None]
__all__ = ["Program", "Step", "sized"]
