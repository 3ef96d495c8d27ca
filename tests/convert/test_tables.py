import warnings

import numpy as np
import pytest

import llmc
from tests.support import reference
from tests.support.checkpoints import CONFIGS, random_prompts, random_tensors, write_checkpoint

TABLE = "model.embed_tokens.weight"


@pytest.mark.parametrize("differs", [False, True])
def test_a_stored_head_stays_tied_only_if_it_equals_the_table(differs, tmp_path, tiny, built):
    tensors, (prompt,) = random_tensors(CONFIGS["llama-tied"]), random_prompts(7)
    tensors["lm_head.weight"] = tensors[TABLE].copy()
    tensors["lm_head.weight"][-1] += differs
    folder = write_checkpoint(tmp_path / "stored", CONFIGS["llama-tied"], tensors)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engine_folder = llmc.build(folder, tmp_path / "engine", "cpu")
    assert any("tie_word_embeddings" in str(warning.message) for warning in caught) == differs
    sizes = [
        (engine / "model.weights").stat().st_size for engine in (engine_folder, built(tiny("llama-tied")))
    ]
    assert sizes[0] - sizes[1] == pytest.approx(differs * tensors[TABLE].nbytes, abs=256)
    with llmc.load(engine_folder) as engine:
        expected = reference.logits(reference.reference_model(folder), prompt)
        np.testing.assert_allclose(engine.logits(prompt), expected, rtol=0, atol=2e-4)


def test_a_tied_table_may_be_stored_as_the_head_alone(tmp_path):
    tensors, (prompt,) = random_tensors(CONFIGS["llama-tied"]), random_prompts(7)
    tensors["lm_head.weight"] = tensors.pop(TABLE)
    folder = write_checkpoint(tmp_path / "stored", CONFIGS["llama-tied"], tensors)
    with llmc.load(llmc.build(folder, tmp_path / "engine", "cpu")) as engine:
        expected = reference.logits(reference.reference_model(folder), prompt)
        np.testing.assert_allclose(engine.logits(prompt), expected, rtol=0, atol=2e-4)
