import zlib
from collections import Counter
from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import llmc
from llmc.convert import checkpoint_files
from llmc.convert.fingerprints import Fingerprints
from llmc.weights.recipes import Weight


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=8), st.integers(1, 50))
def test_the_crc_is_that_of_the_whole_whatever_was_read(reads, width):
    array = np.random.RandomState(width).randn(40, width).astype(np.float16)
    noted = Fingerprints({"a": Weight.of(array)})
    for read in reads:
        noted.tensors["a"].rows(*sorted(read))
    assert noted.of(["a"]) == {"a": f"{zlib.crc32(array.tobytes()):08x}"}


def test_a_build_reads_each_row_once(tiny, tmp_path, monkeypatch):
    reads, open_tensors = Counter(), checkpoint_files.open_tensors

    def counting(name, weight):
        def rows(start, stop):
            reads.update((name, row) for row in range(start, stop))
            return weight.rows(start, stop)

        return replace(weight, rows=rows)

    def open_counting(path):
        return {name: counting(name, weight) for name, weight in open_tensors(path).items()}

    monkeypatch.setattr(checkpoint_files, "open_tensors", open_counting)
    monkeypatch.setattr("llmc.weights.recipes._RUN_ELEMENTS", 1000)
    llmc.build(tiny("llama"), tmp_path / "engine", "cpu")
    assert set(reads.values()) == {1}
