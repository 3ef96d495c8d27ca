"""A worker process. It runs one rank."""

import gc
import json
import sys
from pathlib import Path

from llmc.backends.parallel.launch import Membership

if __name__ == "__main__":
    orders = json.loads(sys.argv[1])
    gc.disable()
    from llmc.backends.parallel.rank import Rank  # only now, since importing torch takes seconds

    gc.freeze()  # or every full collection walks torch's objects, while all other ranks wait
    gc.enable()
    Rank(Path(orders["folder"]), Membership(**orders["member"])).serve()
