from itertools import combinations, pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import llmc
from llmc.format.graph_files import load_graph
from llmc.format.signature import Signature
from llmc.graphs.passes.stages import divide
from tests.support import reference
from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint
from tests.support.oracles import TOLERANCE, assert_matches, oracle
from tests.support.ranks import load_in_threads


@given(st.lists(st.integers(1, 50), min_size=1, max_size=9), st.data())
def test_no_division_has_a_lighter_heaviest_stage(sizes, data):
    count = data.draw(st.integers(1, len(sizes)))

    def heaviest(starts):
        return max(sum(sizes[start:stop]) for start, stop in pairwise([0, *starts, len(sizes)]))

    divisions = list(combinations(range(1, len(sizes)), count - 1))
    assert tuple(divide(sizes, count)) in divisions
    assert heaviest(divide(sizes, count)) == min(map(heaviest, divisions))


def test_stages_are_balanced_by_bytes_and_both_ends_hold_a_tied_table(tmp_path):
    # The table weighs as much as three layers.
    sizes = {"num_hidden_layers": 6, "vocab_size": 1728}
    checkpoint = write_checkpoint(tmp_path / "checkpoint", CONFIGS["llama-tied"] | sizes)
    folder = llmc.build(checkpoint, tmp_path / "engine", "cpu", pp=3)
    graphs = [load_graph(folder / f"rank-{rank}") for rank in range(3)]
    assert [len(Signature.of(graph).caches) for graph in graphs] == [1, 4, 1]
    assert ["model.embed_tokens.weight" in graph.initializers for graph in graphs] == [True, False, True]

    (prompt,) = random_prompts(11)
    with load_in_threads(folder) as engine:
        expected = reference.logits(reference.reference_model(checkpoint), prompt)
        np.testing.assert_allclose(engine.logits(prompt), expected, rtol=0, atol=TOLERANCE)


def test_a_stage_without_attention_does_not_limit_the_cache(tiny, built):
    folder = built(tiny("decilm"), pp=4)
    graphs = [load_graph(folder / f"rank-{rank}") for rank in range(4)]
    assert [len(Signature.of(graph).caches) for graph in graphs] == [0, 1, 0, 1]
    with load_in_threads(folder, kv_cache_tokens=4096, max_batch_size=1) as engine:
        assert engine.stats()["cache_tokens"] == 4096


def test_as_many_stages_as_layers_with_work(built):
    folder, expected = oracle("decilm")  # one of its layers is empty
    with load_in_threads(built(folder, pp=4), max_batch_tokens=32) as engine:
        assert_matches(engine, expected, new_tokens=3, alone=[2])
