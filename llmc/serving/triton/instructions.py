"""The commands that start an exported repository and send it a first request."""

import json
import shlex
import sys
from pathlib import Path

from llmc.serving.triton.contract import model_name
from llmc.serving.triton.repository import Export
from llmc.serving.triton.settings import STACK_KIB

_SCRIPT = Path(__file__).parents[3] / "scripts/tritonserver.py"


def instructions(export: Export, repository: Path) -> str:
    folder = shlex.quote(str(repository.expanduser().resolve()))
    script = "python scripts/tritonserver.py"
    if _SCRIPT.is_file():
        script = shlex.join([sys.executable, str(_SCRIPT)])
    # Triton hands the repository's path to a shell unquoted, which `.` survives.
    lines = [
        "# Start a Triton Server whose Python has llmc:",
        f"(cd {folder} && ulimit -s {STACK_KIB} && tritonserver --model-repository=.)",
        "# Or install one and start it on loopback, with the script in llmc's checkout:",
        f"{script} {folder}",
        "# Or see the Dockerfile in the repository. Then:",
    ]
    return "\n".join([*lines, *(_first_request(export, head) for head in export.heads)])


def _first_request(export: Export, head: str) -> str:
    classifier, has_text = export.manifest.classifier, export.manifest.no_text is None
    ids = [1, 2, 3, *(classifier.markers[:1] if classifier and classifier.read_at == "last_marker" else [])]
    name, data = ("text_input", ["Once upon a time"]) if has_text else ("input_ids", ids)
    body: dict[str, object]
    if head == "generate":
        route, body = f"{export.name}/generate", {name: data[0] if has_text else data, "max_tokens": 16}
    else:
        datatype = "BYTES" if has_text else "INT32"
        tensor = {"name": name, "datatype": datatype, "shape": [1, len(data)], "data": data}
        route, body = f"{model_name(export.name, head)}/infer", {"inputs": [tensor]}
    return f"curl 127.0.0.1:8000/v2/models/{route} -d {shlex.quote(json.dumps(body))}"
