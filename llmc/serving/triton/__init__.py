"""Triton Inference Server: the model repository that `llmc triton` writes, and the models that run in it."""

import atexit
import json
import os
from pathlib import Path
from typing import Any

from llmc.base.processes import Watchdog
from llmc.serving.triton.settings import read_settings

_CLEAN_UP_SECONDS = 2


def open_model(arguments: dict[str, str]) -> Any:
    """Every exported model.py calls this with Triton's arguments, so its name and signature are fixed."""
    name, version = arguments["model_name"], arguments["model_version"]
    folder = Path(arguments["model_repository"], version)
    settings = read_settings(folder)
    # If the server is killed during a request, Triton's own clean-up hangs, and the engine would keep its GPU.
    atexit.register(Watchdog(os.getpid(), os.getppid(), _CLEAN_UP_SECONDS).close)
    if settings.role == "engine":
        from llmc.serving.triton.owner import Owner

        outputs = {output["name"] for output in json.loads(arguments["model_config"])["output"]}
        return Owner(folder, settings, name, version, outputs)
    from llmc.serving.triton.forwarder import Forwarder

    return Forwarder(settings.role, name.removesuffix(f"_{settings.role}"), int(version))
