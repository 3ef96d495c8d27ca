"""Hub ids, against a stand-in for the hub whose revisions hold different weights."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import numpy as np
import pytest

import llmc
from tests.support import commands, reference
from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint
from tests.support.oracles import TOLERANCE


@pytest.fixture
def revisions(tiny, tmp_path, monkeypatch):
    revisions = {None: tiny("llama"), "v2": tiny("qwen2")}

    def snapshot_download(name, revision, allow_patterns):
        if revision not in revisions:
            raise OSError(f"Revision Not Found: {revision}")
        folder = tmp_path / f"snapshot-{revision}"
        folder.mkdir(exist_ok=True)
        for path in revisions[revision].iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, folder)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return revisions


def assert_is_built_from(folder, checkpoint):
    (prompt,) = random_prompts(7)
    expected = reference.forward(reference.reference_model(checkpoint), prompt).logits[0]
    with llmc.load(folder, kv_cache_tokens=64) as engine:
        np.testing.assert_allclose(engine.logits(prompt), expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("revision", [None, "v2"])
def test_the_revision_picks_the_weights(revisions, tmp_path, revision):
    options = ["--revision", revision] if revision else []
    assert (
        commands.llmc("build", "owner/model", "-o", tmp_path / "engine", "--target", "cpu", *options).status
        == 0
    )
    assert_is_built_from(tmp_path / "engine", revisions[revision])


def test_a_cached_model_builds_offline(tiny, tmp_path, monkeypatch):
    """Through the hub's own library, over a cache that holds the files of the model and not all of its repository."""
    repository, commit = tmp_path / "cache/models--owner--model", "0" * 40
    shutil.copytree(tiny("llama"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    (repository / "trees").mkdir()
    names = ["config.json", "model.safetensors", "README.md", "pytorch_model.bin", "onnx/config.json"]
    tree = {"format_version": 1, "files": {name: {"size": 1, "blob_id": commit} for name in names}}
    (repository / "trees" / f"{commit}.json").write_text(json.dumps(tree))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_is_built_from(llmc.build("owner/model", tmp_path / "engine", "cpu"), tiny("llama"))
    with pytest.raises(llmc.LlmcError, match="cannot be fetched from the hub"):
        llmc.build("owner/other", tmp_path / "other", "cpu")


@pytest.mark.parametrize(
    "changes",
    [{"architectures": ["MambaForCausalLM"]}, {"quantization_config": {"quant_method": "bitsandbytes"}}],
)
def test_what_cannot_be_built_is_refused_before_its_weights_are_fetched(revisions, tmp_path, changes):
    revisions[None] = write_checkpoint(tmp_path / "hub", CONFIGS["llama"] | changes, {"a": np.ones(1)})
    with pytest.raises(llmc.LlmcError, match=r"Mamba|bitsandbytes"):
        llmc.build("owner/model", tmp_path / "engine", "cpu")
    assert [path.name for path in (tmp_path / "snapshot-None").iterdir()] == ["config.json"]


def test_a_revision_that_cannot_be_had_is_refused(revisions, tmp_path):
    with pytest.raises(llmc.LlmcError, match="Revision Not Found: v3"):
        llmc.build("owner/model", tmp_path / "engine", "cpu", revision="v3")
    with pytest.raises(llmc.LlmcError, match="--revision is for hub ids"):
        llmc.build(revisions["v2"], tmp_path / "engine", "cpu", revision="v2")
    assert not (tmp_path / "engine").exists()
