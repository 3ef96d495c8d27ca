"""Runs the `llmc` command as a user would."""

import contextlib
import io
import subprocess
import sys
from types import SimpleNamespace

from llmc.cli import run


def llmc(*arguments):
    """In this process, which is quick. The result has `status`, `out` and `err`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = run([str(argument) for argument in arguments])
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def llmc_process(*arguments, **options):
    """In a process of its own. `options` are those of `subprocess.run`."""
    command = [sys.executable, "-m", "llmc", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, **options)
    return SimpleNamespace(status=done.returncode, out=done.stdout, err=done.stderr)
