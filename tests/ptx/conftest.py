import pytest


def pytest_runtest_setup(item):
    if not item.config.pluginmanager.has_plugin("tests.ptx.plugin") and not item.get_closest_marker("gpu"):
        pytest.skip("needs the stand-in GPU: run `make test-ptx`")
