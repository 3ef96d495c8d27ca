"""An engine's folder that is replaced while it is read."""

import shutil

import pytest

import llmc
from llmc.format.folder import read_whole
from llmc.format.manifest import read_manifest, verify_files


@pytest.fixture
def out(tmp_path, tiny, built):
    return shutil.copytree(built(tiny("llama")), tmp_path / "engine")


@pytest.mark.parametrize("how", ["not at all", "build", "copy"])
@pytest.mark.parametrize("verifies", [False, True])
def test_what_is_read_belongs_to_one_engine(out, tiny, built, how, verifies):
    other, reads, discarded = built(tiny("qwen2")), [], []

    def read(folder):
        reads.append(manifest := read_manifest(folder))
        if len(reads) == 1 and how == "build":
            llmc.build(tiny("qwen2"), out, "cpu", force=True)
        elif len(reads) == 1 and how == "copy":
            shutil.copytree(other, out, dirs_exist_ok=True)
        if verifies:
            verify_files(folder, manifest)
        return manifest.architecture, (folder / "model.weights").read_bytes()

    replaced = how != "not at all"
    expected = ("Qwen2ForCausalLM", other) if replaced else ("LlamaForCausalLM", built(tiny("llama")))
    assert read_whole(out, read, discarded.append) == (
        expected[0],
        (expected[1] / "model.weights").read_bytes(),
    )
    assert (len(reads), len(discarded)) == (1 + replaced, replaced and not verifies)


def test_a_folder_that_never_rests_is_an_error(out, tiny):
    with pytest.raises(llmc.LlmcError, match="changed each of 5 times"):
        read_whole(out, lambda folder: llmc.build(tiny("llama"), folder, "cpu", force=True))
