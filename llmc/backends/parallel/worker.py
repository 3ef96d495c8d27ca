"""A worker process. It runs one rank, and never outlives its parent."""

import gc
import json
import os
import sys
import threading
import time
from pathlib import Path

from llmc.backends.parallel.launch import Seat


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)  # an orderly exit would wait for the GPU, where a collective may never end


if __name__ == "__main__":
    orders = json.loads(sys.argv[1])
    threading.Thread(target=_follow, args=[orders["parent"]], daemon=True).start()
    gc.disable()
    from llmc.backends.parallel.rank import Rank  # only now, since importing torch takes seconds

    gc.freeze()  # or every full collection walks torch's objects, while all other ranks wait
    gc.enable()
    Rank(Path(orders["folder"]), Seat(**orders["seat"])).serve()
