"""`llmc doctor`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from llmc.base.errors import CheckFailed
from llmc.base.memory import format_bytes
from llmc.cli.options import json_option
from llmc.cli.output import one_line, print_facts


def _describe(device: dict[str, Any]) -> str:
    return f"{device['name']}, {format_bytes(device['memory_bytes'])}"


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@json_option
def doctor(folder: Path | None, as_json: bool) -> None:
    """Show what is installed, and whether each target computes correctly here.

    A small model is built for each target and compared with a formula. With an engine, only its target is
    checked, and then the engine is loaded and asked for an answer.

    \b
    Example:
      llmc doctor
    """
    from llmc.tools.doctor import devices, examine, versions

    pending, findings = examine(folder), []
    if not as_json:
        print_facts(
            {"versions": versions()} | {facts["device"]: _describe(facts) for facts in devices()}, {}
        )
        print()
    for finding in pending:
        findings.append(finding)
        if not as_json:
            print(f"{finding.name:<9} {finding.status:<12} {one_line(finding.detail)}", flush=True)
    failed = [finding.name for finding in findings if finding.status == "failed"]
    passed = not failed and any(finding.status == "passed" for finding in findings)
    if as_json:
        checks = [asdict(finding) for finding in findings]
        print(
            json.dumps({"versions": versions(), "devices": devices(), "checks": checks, "passed": passed})
        )
    if not passed:
        raise CheckFailed(f"These failed: {', '.join(failed)}." if failed else "No target can run here.")
