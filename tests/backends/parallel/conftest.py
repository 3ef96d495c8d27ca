import json

import psutil
import pytest


@pytest.fixture
def workers():
    """`workers()` is the worker processes below this one, by rank. None may be left when the test ends."""

    def find():
        found = [
            (child.cmdline(), child) for child in psutil.Process().children(recursive=True) if _alive(child)
        ]
        own = [
            (json.loads(line[-1]), child)
            for line, child in found
            if "llmc.backends.parallel.worker" in line
        ]
        return {orders["member"]["rank"]: child for orders, child in own}

    yield find
    assert not find()


def _alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
