"""A script that kills a process once its parent has gone. It imports nothing of llmc's, so that it stays small."""

import os
import signal
import sys
import time
from contextlib import suppress

_POLL_SECONDS = 0.2


def _parent_in(stat: int) -> int:
    """Raises once the process has ended, even if another has its id by now."""
    state, parent = os.pread(stat, 4096, 0).rpartition(b")")[2].split()[:2]
    if state == b"Z":
        raise ProcessLookupError
    return int(parent)


def watch(pid: int, parent: int, grace: float) -> None:
    with suppress(FileNotFoundError, ProcessLookupError):
        stat = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        while _parent_in(stat) == parent:
            time.sleep(_POLL_SECONDS)
        time.sleep(grace)
        _parent_in(stat)  # it may have ended by itself
        os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    watch(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
