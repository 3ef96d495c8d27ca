"""A pytest plugin for a machine that can install and download nothing: what needs either is skipped, by name."""

import pytest
from huggingface_hub import try_to_load_from_cache

_OWN = ("llmc", "tests", "benchmarks", "scripts")


def _skip_if_a_package_is_absent(report, error, path):
    while error and not isinstance(error, ModuleNotFoundError):
        error = error.__cause__ or error.__context__
    if report.failed and error and error.name and error.name.partition(".")[0] not in _OWN:
        report.outcome, report.longrepr = "skipped", (str(path), 0, f"Skipped: needs {error.name}")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:
        _skip_if_a_package_is_absent(report, report.call.excinfo.value, collector.path)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.excinfo:
        _skip_if_a_package_is_absent(report, call.excinfo.value, item.path)
    return report


def pytest_configure(config):
    class FailuresAtOnce:
        """pytest explains failures at the end, which a run that is stopped may not reach."""

        @pytest.hookimpl(trylast=True)
        def pytest_runtest_logreport(self, report):
            if report.failed and (terminal := config.pluginmanager.get_plugin("terminalreporter")):
                terminal.write_line(report.longreprtext)

    config.pluginmanager.register(FailuresAtOnce())


def pytest_runtest_setup(item):
    from tests.support.checkpoints import SMOLLM2

    if "smollm2" in item.fixturenames and not try_to_load_from_cache(SMOLLM2, "model.safetensors"):
        pytest.skip(f"{SMOLLM2} is not in the hub's cache")


def pytest_collection_modifyitems(items):
    """Whole engines first, and bfloat16 before the other dtypes, in case time runs out."""
    items.sort(key=lambda item: (not item.get_closest_marker("gpu"), "bfloat16" not in item.name))
