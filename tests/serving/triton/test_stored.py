"""A repository that release 0.1.0 exported. Never export it again. Its answers are transformers'."""

import json
import shutil
from pathlib import Path

import numpy as np

from tests.support import commands
from tests.support.oracles import TOLERANCE

STORED = Path(__file__).parents[2] / "fixtures/triton-1"
ANSWERS = json.loads((STORED / "answers.json").read_text())


def test_it_answers_as_it_did(server, repository, load_models):
    shutil.copytree(STORED / "models", repository, dirs_exist_ok=True)
    load_models("stored")
    for adapter, key in (None, "tokens"), ("tuned", "tuned_tokens"):
        params = {"max_tokens": 6, "lora_name": adapter}
        request = {"text_input": ANSWERS["text"], "sampling_parameters": params, "return_output_ids": True}
        (response,) = server.generate("stored", **request)
        assert response["output_ids"].tolist() == [ANSWERS[key]]
    for model, output in ("stored_embed", "embedding"), ("stored_scorer_classify", "scores"):
        (row,) = server.infer(model, text_input=[[ANSWERS["text"]]])[output]
        np.testing.assert_allclose(row, ANSWERS[output], rtol=0, atol=TOLERANCE)
    status, reply = server.http("models/stored/generate", {"text_input": "a", "prompt_logprobs": 0})
    assert (status, "has no output `prompt_logprobs`" in reply["error"]) == (400, True)
    assert server.infer("stored_adapters", unload="tuned")["loaded"] == []


def test_it_takes_a_new_version(tmp_path):
    models = shutil.copytree(STORED / "models", tmp_path / "models")
    done = commands.llmc("triton", STORED / "models/stored/1/engine", "-o", models, "--name", "stored")
    assert (done.status, "version 2" in done.err, "other weights" in done.err) == (0, True, False)
    assert "without embedding_request" in done.err
