from functools import cache

import pytest

import llmc


@pytest.fixture(scope="session")
def rtx(tmp_path_factory):
    """`rtx(model, dtype, **options)` is the folder of an engine that TensorRT-RTX built. Do not change it."""
    import tensorrt_rtx  # noqa: F401 (so that its absence is told apart from a failed build)

    @cache
    def build(model, dtype="float32", **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LLMC_TENSORRT", "tensorrt-rtx")
            return llmc.build(
                model, tmp_path_factory.mktemp("rtx") / "engine", "tensorrt", dtype, **options
            )

    return build
