"""One server for most tests. It starts empty, and each test loads the models that it needs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import llmc
from tests.support import commands
from tests.support.server import has_exited, running_server, write_text_checkpoint


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def server(repository):
    with running_server(
        repository, "--model-control-mode=explicit", "--disable-auto-complete-config"
    ) as server:
        yield server
        processes = server.processes()
    assert server.process.returncode == 0, "a model did not unload"
    assert all(map(has_exited, processes))


@pytest.fixture(scope="session")
def load_models(server, repository):
    """`load_models(name)` loads that model and those that forward to it."""

    def load(name):
        models = [path.name for pattern in (name, f"{name}_*") for path in repository.glob(pattern)]
        with ThreadPoolExecutor(len(models)) as pool:
            list(pool.map(server.client.load_model, models))

    return load


@pytest.fixture(scope="session")
def serve(load_models, repository):
    """`serve(engine, name, *options)` exports an engine and loads its models. `then` is called between the two."""

    def export_and_load(engine, name, *options, then=lambda: None):
        done = commands.llmc("triton", engine, "-o", repository, "--name", name, "--threads", 1, *options)
        assert done.status == 0, done.err
        then()
        load_models(name)

    return export_and_load


@pytest.fixture(scope="session")
def text_checkpoint(tmp_path_factory):
    """Its context is long, so that a request can be kept running."""
    return write_text_checkpoint(tmp_path_factory.mktemp("text"), max_position_embeddings=1 << 17)


@pytest.fixture(scope="session")
def chat(serve, built, text_checkpoint):
    """The engine that is served as `chat`, open in this process too."""
    serve(built(text_checkpoint, adapter_slots=2), "chat", "--max-batch-size", 32)
    with llmc.load(built(text_checkpoint), kv_cache_tokens=1 << 17, threads=1) as engine:
        yield engine
