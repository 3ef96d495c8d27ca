"""Triton Inference Server: the model repository that `llmc triton` writes, and the models that run in it."""

from pathlib import Path
from typing import Any

from llmc.serving.settings import read_settings


def open_model(arguments: dict[str, str]) -> Any:
    """Every exported model.py calls this with Triton's arguments, so its name and signature are fixed."""
    name, version = arguments["model_name"], arguments["model_version"]
    folder = Path(arguments["model_repository"], version)
    settings = read_settings(folder)
    if settings.role == "engine":
        from llmc.serving.owner import Owner

        return Owner(folder, settings, name, version)
    from llmc.serving.forwarder import Forwarder

    return Forwarder(settings.role, name.removesuffix(f"_{settings.role}"), int(version))
