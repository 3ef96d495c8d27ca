"""Triton Inference Server: the model repository that `llmc triton` writes, and the models that run in it."""

import os
import select
import signal
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from llmc.serving.settings import read_settings


def open_model(arguments: dict[str, str]) -> Any:
    """Every exported model.py calls this with Triton's arguments, so its name and signature are fixed."""
    name, version = arguments["model_name"], arguments["model_version"]
    folder = Path(arguments["model_repository"], version)
    settings = read_settings(folder)
    threading.Thread(target=_die_with_server, name="llmc-watchdog", daemon=True).start()
    if settings.role == "engine":
        from llmc.serving.owner import Owner

        return Owner(folder, settings, name, version)
    from llmc.serving.forwarder import Forwarder

    return Forwarder(settings.role, name.removesuffix(f"_{settings.role}"), int(version))


def _die_with_server() -> None:
    """If the server is killed during a request, Triton's own clean-up hangs, and the engine would keep its GPU."""
    with suppress(AttributeError, OSError):  # a Python or a kernel without process descriptors
        select.select([os.pidfd_open(os.getppid())], [], [])
        signal.alarm(2)  # the kernel ends the process, since that clean-up hangs with the GIL held
