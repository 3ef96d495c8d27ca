"""Progress is drawn on a terminal, and never into a pipe."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

from tests.support.commands import llmc_process

PLAIN = {name: value for name, value in os.environ.items() if not name.startswith(("TTY_", "FORCE_COLOR"))}


def test_a_build_draws_a_full_bar_on_a_terminal(tiny, tmp_path):
    screen, terminal = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "llmc",
        "build",
        tiny("llama"),
        "-o",
        tmp_path / "engine",
        "--target",
        "cpu",
    ]
    drawn = b""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=terminal, env=PLAIN | {"TERM": "xterm"}
    ) as build:
        os.close(terminal)
        # how a closed terminal ends
        with (
            os.fdopen(screen, "rb", buffering=0) as reader,
            suppress(OSError),
        ):
            while chunk := reader.read(4096):
                drawn += chunk
        assert b"\x1b" not in build.stdout.read()
    assert build.returncode == 0
    assert b"100%" in drawn.rpartition(b"Writing weights")[2]


def test_a_piped_build_draws_nothing(tiny, tmp_path):
    done = llmc_process("build", tiny("llama"), "-o", tmp_path / "engine", "--target", "cpu", env=PLAIN)
    assert done.status == 0
    assert "Writing weights" not in done.err + done.out
    assert "\x1b" not in done.err + done.out
