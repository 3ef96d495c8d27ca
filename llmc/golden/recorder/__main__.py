import sys
from importlib import import_module
from pathlib import Path

# As a package of its own, since this Python may have no llmc.
sys.path[0] = str(Path(__file__).parents[1])
import_module("recorder").record(Path(sys.argv[1]))
