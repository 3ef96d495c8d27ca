import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers.sentence_transformer import modules

from llmc.runtime.pooling import Pooling

MODES = {
    "first": "cls",
    "last": "lasttoken",
    "mean": "mean",
    "max": "max",
    "mean_sqrt_len": "mean_sqrt_len_tokens",
    "weighted_mean": "weightedmean",
}


@given(
    st.lists(st.sampled_from(list(MODES)), min_size=1, max_size=3), st.integers(0, 11), st.integers(1, 12)
)
def test_rows_in_chunks_pool_as_in_sentence_transformers(modes, unpooled, chunk):
    rows = np.random.RandomState(0).randn(12, 5)
    pooling = Pooling(modes, range(unpooled, 12))
    for start in range(0, 12, chunk):
        if wanted := [position for position in pooling.span if start <= position < start + chunk]:
            pooling.add(rows[wanted].sum(axis=0, keepdims=True) if pooling.sums else rows[wanted])
    reference = modules.Pooling(5, [MODES[mode] for mode in modes], include_prompt=False)
    expected = reference({"token_embeddings": torch.from_numpy(rows)[None], "prompt_length": unpooled})
    np.testing.assert_allclose(pooling.result(), expected["sentence_embedding"][0], rtol=0, atol=1e-12)
