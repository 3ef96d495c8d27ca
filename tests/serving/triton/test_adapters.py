import json

import numpy as np
import pytest

import llmc
from tests.support import commands
from tests.support.adapters import write_adapter, write_merged
from tests.support.checkpoints import random_prompts
from tests.support.oracles import TOLERANCE

(PROMPT,) = random_prompts(20)


@pytest.fixture(scope="module")
def slotted(built, tiny):
    return built(tiny("llama"), adapter_slots=2)


def test_adapters_come_and_go_while_serving(server, serve, repository, built, tiny, slotted, tmp_path):
    def control(**body):
        status, reply = server.http("models/tuned_adapters/generate", body)
        return np.atleast_1d(reply["loaded"]).tolist() if status == 200 else (status, reply["error"])

    def assert_is_merged(name, folder):
        checkpoint = (
            write_merged(tmp_path / f"merged-{name}", tiny("llama"), folder) if name else tiny("llama")
        )
        with llmc.load(built(checkpoint), threads=1) as merged:
            params = {"max_tokens": 8, "lora_name": name}
            (response,) = server.generate("tuned", input_ids=PROMPT, sampling_parameters=params)
            assert response["output_ids"].tolist() == [merged.generate([PROMPT], max_tokens=8)[0].token_ids]
            actual = server.infer("tuned_embed", {"adapter": name} if name else None, input_ids=[PROMPT])[
                "embedding"
            ]
            np.testing.assert_allclose(actual, merged.embed([PROMPT]), rtol=0, atol=TOLERANCE)

    shipped = write_adapter(tmp_path / "shipped", tiny("llama"), seed=1)
    serve(slotted, "tuned", "--heads", "generate,embed", "--adapter", f"sql={shipped}")
    assert control() == ["sql"]
    # Triton's OpenAI frontend offers the adapters that these two files name.
    assert json.loads((repository / "tuned/1/model.json").read_text())["enable_lora"] is True
    assert list(json.loads((repository / "tuned/1/multi_lora.json").read_text())) == ["sql"]
    assert_is_merged("sql", shipped)
    assert_is_merged(None, None)

    added = write_adapter(repository / "tuned/1/adapters/007", tiny("llama"), seed=2)
    assert control(load="007") == ["007", "sql"]
    assert_is_merged("007", added)
    assert control(unload="sql") == ["007"]
    status, reply = server.http("models/tuned/generate", {"input_ids": PROMPT, "lora_name": "sql"})
    assert (status, reply["error"]) == (400, "No adapter 'sql' is loaded. Loaded: 007.")

    write_adapter(repository / "tuned/1/outside", tiny("llama"))
    for path in (str(shipped), "../outside", "sql/", "sql/../007", ".", "", "sql\0"):
        status, message = control(load=path, unload="007")
        assert (status, message[:19]) == (400, "There is no adapter")
    (repository / "tuned/1/adapters/empty").mkdir()
    assert control(load="empty", unload="007")[0] == 400
    assert control(load="sql", unload="007") == ["sql"], "a swap that was refused unloaded the old adapter"


def test_an_adapter_that_cannot_load_is_refused_at_export(built, tiny, slotted, tmp_path):
    good, other = (
        write_adapter(tmp_path / "good", tiny("llama")),
        write_adapter(tmp_path / "other", tiny("qwen3")),
    )
    for engine, adapters, cause in [
        (slotted, [f"a={other}"], "another base model"),
        (slotted, [f"../a={good}"], "An adapter's name"),
        (slotted, [f"a={tmp_path}"], "not a PEFT adapter"),
        (slotted, [good], "NAME=FOLDER"),
        (slotted, [f"a={good}", f"a={good}"], "a name of its own"),
        (built(tiny("llama")), [f"a={good}"], "--adapter-slots 1"),
    ]:
        done = commands.llmc(
            "triton", engine, "-o", tmp_path / "models", *(f"--adapter={a}" for a in adapters)
        )
        assert (done.status, cause in done.err) == (2, True), done.err
        assert sorted(path.name for path in tmp_path.iterdir()) == ["good", "other"]
