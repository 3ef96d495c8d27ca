"""Hub ids, against a stand-in for the hub whose revisions hold different weights."""

import shutil
from fnmatch import fnmatch

import huggingface_hub
import numpy as np
import pytest

import llmc
from tests.support import commands, reference
from tests.support.checkpoints import random_prompts
from tests.support.oracles import TOLERANCE


@pytest.fixture
def revisions(tiny, tmp_path, monkeypatch):
    revisions = {None: tiny("llama"), "v2": tiny("qwen2")}

    def list_repo_files(name, revision):
        if revision not in revisions:
            raise OSError(f"Revision Not Found: {revision}")
        return [path.name for path in revisions[revision].iterdir()]

    def snapshot_download(name, revision, allow_patterns=(), local_files_only=False):
        folder = tmp_path / f"snapshot-{revision}"
        if local_files_only and not folder.exists():
            raise OSError("Not cached")
        folder.mkdir(exist_ok=True)
        for path in revisions[revision].iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, folder)
        return folder

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)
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
    assert commands.llmc("build", "owner/model", "-o", tmp_path / "engine", "--target", "cpu", *options).status == 0
    assert_is_built_from(tmp_path / "engine", revisions[revision])


def test_a_downloaded_revision_builds_offline(revisions, tmp_path, monkeypatch):
    def offline(name, revision):
        raise OSError("No route to host")

    llmc.build("owner/model", tmp_path / "first", "cpu", revision="v2")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert_is_built_from(llmc.build("owner/model", tmp_path / "second", "cpu", revision="v2"), revisions["v2"])
    with pytest.raises(llmc.LlmcError, match=r"cannot be fetched from the hub \(No route to host\)"):
        llmc.build("owner/model", tmp_path / "third", "cpu")


def test_a_revision_that_cannot_be_had_is_refused(revisions, tmp_path):
    with pytest.raises(llmc.LlmcError, match="Revision Not Found: v3"):
        llmc.build("owner/model", tmp_path / "engine", "cpu", revision="v3")
    with pytest.raises(llmc.LlmcError, match="--revision is for hub ids"):
        llmc.build(revisions["v2"], tmp_path / "engine", "cpu", revision="v2")
    assert not (tmp_path / "engine").exists()
