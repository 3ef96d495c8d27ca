"""The repository's Dockerfile, which installs what its engines need."""

import re
from pathlib import Path

from llmc.backends.targets import find_target
from llmc.base.errors import LlmcError, brief, warn
from llmc.base.version import VERSION
from llmc.format.manifest import Manifest

DOCKERFILE = "Dockerfile"
_TEMPLATE = Path(__file__).with_name("assets") / DOCKERFILE


def build_arguments(manifest: Manifest) -> dict[str, list[str]]:
    """The values of the Dockerfile's `ARG` lines. A TensorRT engine loads only on the version that built it."""
    extras, pins = [find_target(manifest.target).extra, "sentencepiece"], [f"llmc=={VERSION}"]
    if manifest.ranks > 1:
        extras.append("torch")
    if "library" in manifest.backend:
        pin = f"{manifest.backend['library']}=={manifest.backend.get('version')}"
        if not re.fullmatch(r"tensorrt(-rtx)?==[0-9][0-9a-z.]*", pin):  # it goes into a shell's command
            raise LlmcError(
                f"The engine's manifest names {brief(pin)}, which is no TensorRT. Build it again."
            )
        extras.append(manifest.backend["library"])
        pins.append(pin)
    return {"EXTRAS": extras, "PINS": pins}


def write_dockerfile(path: Path, arguments: dict[str, list[str]]) -> None:
    text = _TEMPLATE.read_text()
    for name, values in arguments.items():
        text = text.replace(f"ARG {name}=\n", f"ARG {name}={','.join(values)}\n")
    path.write_text(text)


def warn_if_lacking(path: Path, arguments: dict[str, list[str]]) -> None:
    """Of a Dockerfile that an earlier export wrote. A user's own is not judged."""
    text = path.read_text(errors="replace") if path.is_file() else ""
    found = dict(re.findall(r"^ARG (EXTRAS|PINS)=(\S*)", text, re.MULTILINE))
    if "EXTRAS" not in found:
        return
    for name, values in arguments.items():
        if missing := [value for value in values if value not in found.get(name, "").split(",")]:
            warn(
                f"{path} is kept as it was, and its {name} lack {', '.join(missing)}, which this engine needs. "
                "Edit it, or use a repository of its own: an image holds one version of each package."
            )
