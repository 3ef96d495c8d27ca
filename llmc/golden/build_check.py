"""`llmc build --check`: records a golden, and holds the new engine to it before the engine is kept."""

import sys
from collections.abc import Callable
from pathlib import Path

from llmc.core.errors import CheckFailed
from llmc.core.options import BuildOptions
from llmc.golden.check import check
from llmc.golden.record import record_checkpoint
from llmc.golden.reference import ReferenceOptions
from llmc.golden.render import table
from llmc.golden.subject import Subject


def checker(model: str, options: BuildOptions) -> Callable[[Path], None]:
    """A checkpoint that has no reference is refused now, before the build."""
    reference = ReferenceOptions(lora=options.lora, revision=options.revision)
    subject = Subject(model, reference, options.max_seq_len)

    def verify(engine: Path) -> None:
        report = check(engine, record_checkpoint(subject))
        if not report.passed:
            print(table(report), file=sys.stderr)
            raise CheckFailed(f"{report.summary} The engine was not kept; build without --check to examine it.")
        print(f"Golden check. {report.summary}", file=sys.stderr)

    return verify
