"""A build that fails, is killed or races leaves the earlier engine whole and nothing half-written."""

import errno
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import llmc
from llmc.format.manifest import read_manifest
from tests.support.adapters import write_adapter
from tests.support.commands import llmc_process

KILLED_BUILD = """
import os, signal, sys, llmc, llmc.convert.build as build
setattr(build, sys.argv[3], lambda *arguments: os.kill(os.getpid(), signal.SIGKILL))
llmc.build(sys.argv[1], sys.argv[2], "cpu", force=True)
"""


@pytest.fixture
def out(tmp_path, tiny):
    return llmc.build(tiny("qwen2"), tmp_path / "engine", "cpu")


def assert_holds(out, architecture, alone=True):
    llmc.load(out).close()
    assert read_manifest(out).architecture == architecture
    assert not alone or list(out.parent.iterdir()) == [out]


def test_only_force_replaces_an_engine(out, tiny):
    with pytest.raises(llmc.LlmcError, match="--force"):
        llmc.build(tiny("llama"), out, "cpu")
    assert_holds(out, "Qwen2ForCausalLM")
    assert_holds(llmc.build(tiny("llama"), out, "cpu", force=True), "LlamaForCausalLM")


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_force_replaces_nothing_else(tmp_path, tiny, name):
    (tmp_path / name).write_text("{}")
    for out in (tmp_path, tmp_path / name):
        with pytest.raises(llmc.LlmcError, match="not an llmc engine"):
            llmc.build(tiny("llama"), out, "cpu", force=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_force_deletes_neither_the_builds_inputs_nor_the_working_directory(out, tiny, monkeypatch):
    with pytest.raises(llmc.LlmcError, match="would delete"):
        llmc.build(
            tiny("llama"), out, "cpu", lora=write_adapter(out / "adapter", tiny("llama")), force=True
        )
    monkeypatch.chdir(out)
    with pytest.raises(llmc.LlmcError, match="working directory"):
        llmc.build(tiny("llama"), ".", "cpu", force=True)
    assert_holds(out, "Qwen2ForCausalLM")


@pytest.mark.parametrize("step", ["save_graph", "write_manifest"])
def test_a_killed_build(out, tiny, step):
    killed = subprocess.run([sys.executable, "-c", KILLED_BUILD, tiny("llama"), out, step], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert_holds(out, "Qwen2ForCausalLM", alone=False)
    (partial,) = set(out.parent.iterdir()) - {out}
    with pytest.raises(llmc.LlmcError, match="not an llmc engine"):
        llmc.load(partial)
    assert_holds(llmc.build(tiny("llama"), out, "cpu", force=True), "LlamaForCausalLM")


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), llmc.LlmcError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_full_disk_and_an_interrupt(out, tiny, monkeypatch, fault, raised):
    def fail(*arguments):
        raise fault

    monkeypatch.setattr(os, "pwrite", fail)
    with pytest.raises(raised):
        llmc.build(tiny("llama"), out, "cpu", force=True)
    assert_holds(out, "Qwen2ForCausalLM")


def test_a_write_that_the_system_refuses(out, tiny):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    done = llmc_process("build", tiny("llama"), "-o", out, "--force", "--target", "cpu", preexec_fn=limit)
    assert done.status == 2 and done.err.startswith(f"Error: Cannot write {out}")
    assert_holds(out, "Qwen2ForCausalLM")


def test_of_racing_builds_exactly_one_wins(tmp_path, tiny):
    models = {
        "LlamaForCausalLM": tiny("llama"),
        "Qwen2ForCausalLM": tiny("qwen2"),
        "Qwen3ForCausalLM": tiny("qwen3"),
    }
    with ThreadPoolExecutor(3) as pool:
        builds = {
            name: pool.submit(llmc.build, model, tmp_path / "engine", "cpu")
            for name, model in models.items()
        }
    (winner,) = [
        name for name, build in builds.items() if not isinstance(build.exception(), llmc.LlmcError)
    ]
    assert_holds(tmp_path / "engine", winner)
