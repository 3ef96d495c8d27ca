"""Helper processes: the Python that runs them, and the watchdog that leaves none behind."""

import shutil
import subprocess
import sys
from pathlib import Path

from llmc.base import watchdog
from llmc.base.errors import LlmcError


def find_python() -> str:
    """An interpreter like this one. Where Python is embedded, as in Triton Server, `sys.executable` is the host."""
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    candidates = [
        sys.executable,
        *(f"{prefix}/bin/{name}" for prefix in (sys.prefix, sys.base_prefix)),
        name,
    ]
    for candidate in candidates:
        if (
            candidate
            and Path(candidate).name.lower().startswith("python")
            and (found := shutil.which(candidate))
        ):
            return found
    raise LlmcError(f"llmc starts {name} for its helper processes, and there is none. Put it on PATH.")


class Watchdog:
    """Kills the process `pid`, `grace` seconds after `parent` has ended.

    It is a process of its own. A thread would need the GIL, which a call that waits for the dead parent may hold, and
    the kernel's parent-death signal also comes when only the thread that started the process ends.
    """

    def __init__(self, pid: int, parent: int, grace: float = 0) -> None:
        command = [find_python(), "-I", "-S", watchdog.__file__, str(pid), str(parent), str(grace)]
        # In a session of its own, so that Ctrl-C does not reach it.
        self._process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
        )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
