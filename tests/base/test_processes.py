"""The watchdog kills orphans, and nothing else."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from llmc.base.processes import Watchdog, find_python


@pytest.fixture
def sleeper(tmp_path):
    """Its name reads like the fields that follow it in /proc."""
    (tmp_path / "a) Z 1 (b").symlink_to("/bin/sleep")
    with subprocess.Popen(["sleep", "600"], executable=tmp_path / "a) Z 1 (b") as process:
        yield process
        process.kill()


def test_a_process_whose_parent_has_changed_is_killed(sleeper):
    watchdog = Watchdog(sleeper.pid, parent=os.getppid())
    assert sleeper.wait(60) == -signal.SIGKILL
    watchdog.close()


@pytest.mark.parametrize("reaped", [False, True])
def test_a_process_with_its_parent_is_left_alone_and_its_watchdog_ends_with_it(sleeper, reaped):
    before = set(psutil.Process().children())
    watchdog = Watchdog(sleeper.pid, os.getpid())
    (watching,) = set(psutil.Process().children()) - before
    with pytest.raises(subprocess.TimeoutExpired):
        sleeper.wait(1)
    sleeper.terminate()
    if reaped:
        sleeper.wait()
    assert watching.wait(60) == 0
    watchdog.close()


@pytest.mark.parametrize("host", ["", "/bin/true"])
def test_python_is_found_where_it_is_embedded(monkeypatch, host):
    monkeypatch.setattr(sys, "executable", host)
    assert Path(find_python()).parent == Path(sys.prefix, "bin")
