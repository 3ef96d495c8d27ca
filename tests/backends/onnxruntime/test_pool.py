"""The cache on ONNX Runtime is truly paged: a step neither copies nor touches the rest of the pool."""

import subprocess
import sys

PEAK_GROWTH = """
import resource, sys, llmc
with llmc.load(sys.argv[1], kv_cache_tokens=1 << 21) as engine:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert len(engine.generate([[5] * 40, [6] * 3], max_tokens=4, ignore_eos=True)) == 2
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def test_steps_do_not_copy_the_pool(tiny, built):
    kibibytes = int(
        subprocess.check_output([sys.executable, "-c", PEAK_GROWTH, built(tiny("llama"), "ort-cpu")])
    )
    assert kibibytes < 128 << 10  # one layer's pool is 512 MiB
