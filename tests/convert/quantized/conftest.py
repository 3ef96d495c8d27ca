import numpy as np
import pytest

import llmc
from tests.support import reference
from tests.support.checkpoints import random_prompts


@pytest.fixture
def build(tmp_path):
    """Writes a `Quantized` checkpoint and builds it."""

    def build(checkpoint, target="cpu", dtype="float32", **options):
        return llmc.build(
            checkpoint.write(tmp_path / "stored"), tmp_path / "engine", target, dtype, force=True, **options
        )

    return build


@pytest.fixture
def assert_like_twin(tmp_path):
    """Holds an engine to transformers on the dense twin of its checkpoint."""

    def check(folder, checkpoint, length=9):
        (prompt,) = random_prompts(length)
        expected = reference.logits(
            reference.reference_model(checkpoint.write_twin(tmp_path / "twin")), prompt
        )
        with llmc.load(folder, kv_cache_tokens=256) as engine:
            np.testing.assert_allclose(engine.logits(prompt), expected, rtol=0, atol=2e-4)

    return check
