"""Choosing an instruction set, and keeping what was compiled. One function stands in for the kernels."""

import pytest

from llmc import LlmcError
from llmc.backends.cpu import compiler


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    (tmp_path / "kernels.c").write_text("int one(void) { return 1; }")
    return tmp_path / "kernels.c"


def test_the_cache_is_used_only_while_it_is_whole_and_of_this_source(source):
    first = compiler.shared_object("avx2")
    (entry,) = (source.parent / "cache" / "cpu").iterdir()
    written = entry.stat().st_ino
    assert compiler.shared_object("avx2") == first and entry.stat().st_ino == written

    entry.write_bytes(entry.read_bytes()[:-100])
    assert compiler.shared_object("avx2") == first
    assert compiler.shared_object("neon") != first
    source.write_text("int one(void) { return 2; }")
    assert compiler.shared_object("avx2") != first


def test_a_failed_compilation_says_why(source):
    source.write_text("#error no good")
    with pytest.raises(LlmcError, match=r"(?s)no good.*ort-cpu"):
        compiler.shared_object("avx2")


def test_only_what_the_host_runs_may_be_chosen(monkeypatch):
    narrowest = compiler.runnable_sets()[-1]
    monkeypatch.setenv("LLMC_CPU_ISA", narrowest)
    assert compiler.chosen_set() == narrowest
    monkeypatch.setenv("LLMC_CPU_ISA", {"sse2": "neon", "neon": "sse2"}[narrowest])
    with pytest.raises(LlmcError, match=f"this processor runs .*{narrowest}"):
        compiler.chosen_set()
