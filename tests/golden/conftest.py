"""Goldens recorded once for all of these tests."""

from functools import cache

import pytest

from tests.support.commands import llmc


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """`recorded(model, *flags)` is a golden's file. Do not change it."""

    @cache
    def record(model, *flags):
        path = tmp_path_factory.mktemp("golden") / "model.golden"
        done = llmc("golden", "record", model, "-o", path, *flags)
        assert done.status == 0, done.err
        return path

    return record
