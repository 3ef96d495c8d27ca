"""Published encoders pass the goldens that transformers and sentence-transformers give."""

import pytest

from tests.golden.support import assert_passes, verdict

pytestmark = pytest.mark.models


def test_an_embedder_passes_with_its_own_pooling_only(built, recorded):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    assert assert_passes(built(model), recorded(model), "--tolerance", "float16")["alone"]
    assert verdict(built(model, pooling="first"), recorded(model))["first_bad_stage"] == "pooling"


def test_a_reranker_passes(built, recorded):
    model = "cross-encoder/ms-marco-MiniLM-L6-v2"
    assert not assert_passes(built(model), recorded(model))["notes"]
