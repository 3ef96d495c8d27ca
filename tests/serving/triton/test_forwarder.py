import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.checkpoints import random_prompts
from tests.support.oracles import TOLERANCE

TEXTS = ["hello", "the quick brown 🦊 jumps", "café\0"]


def assert_close(actual, expected):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


def column(values):
    return np.array(values, object)[:, None]


def test_text_and_chats(server, chat):
    assert_close(server.infer("chat_embed", text_input=column(TEXTS))["embedding"], chat.embed(TEXTS))
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    assert_close(
        server.infer("chat_embed", messages=column([*map(json.dumps, chats)]))["embedding"],
        chat.embed(chats),
    )


def test_the_keywords_of_embed(server, chat):
    keywords = {"dimensions": 8, "normalize": False}
    outputs = server.infer("chat_embed", keywords, text_input=column(TEXTS))
    assert_close(outputs["embedding"], np.stack([chat.hidden(text)[-1, :8] for text in TEXTS]))


def test_hidden_states_of_padded_rows(server, chat):
    prompts = random_prompts(3, 9)
    outputs = server.infer(
        "chat_hidden", input_ids=[prompts[0] + [-1] * 6, prompts[1]], input_lengths=[[3], [9]]
    )
    expected = np.stack([np.pad(chat.hidden(prompt), [(0, 9 - len(prompt)), (0, 0)]) for prompt in prompts])
    assert_close(outputs["hidden_states"], expected)
    assert outputs["num_input_tokens"].tolist() == [[3], [9]]


def test_a_result_of_over_a_mebibyte(server, chat):
    prompts = random_prompts(*[130] * 32)
    expected = np.stack([chat.hidden(prompt) for prompt in prompts])
    assert_close(server.infer("chat_hidden", input_ids=prompts)["hidden_states"], expected)


def test_plain_http(server, chat):
    body = {"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [2, 1], "data": TEXTS[:2]}]}
    status, reply = server.http("models/chat_embed/infer", body)
    (output,) = (output for output in reply["outputs"] if output["name"] == "embedding")
    assert (status, output["datatype"]) == (200, "FP32")
    assert_close(np.array(output["data"], np.float32).reshape(output["shape"]), chat.embed(TEXTS[:2]))
    status, reply = server.http("models/chat_embed/infer", body | {"parameters": {"size": 3}})
    assert status == 400
    assert "Unknown parameter 'size'" in reply["error"]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"input_lengths": [[1]]}, "exactly one of"),
        ({"text_input": [["a"]], "input_lengths": [[1]]}, "goes with `input_ids`"),
        ({"input_ids": [[3, 4]], "input_lengths": [[3]]}, "between 1 and 2"),
        ({"input_ids": [[3], [320]]}, "Prompt 1: Token id 320"),
        ({"input_ids": [[3]], "parameters": {"truncate": 2}}, "`truncate` must be"),
        ({"text_input": column(["fox " * 20_000, *"a" * 255])}, "over the limit of 1"),
    ],
)
def test_bad_requests(server, chat, inputs, cause):
    with pytest.raises(InferenceServerException, match=rf"INVALID_ARGUMENT.*{cause}"):
        server.infer("chat_hidden", **inputs)


def test_requests_of_any_length_share_a_batch_and_a_bad_one_fails_alone(server, chat):
    def counts():
        (stats,) = server.http("models/chat_embed/stats")[1]["model_stats"]
        return np.array([stats["inference_count"], stats["execution_count"]])

    prompts, before = random_prompts(*range(200, 248)), counts()
    with ThreadPoolExecutor(48) as pool:
        sent = [prompt if index % 4 else [*prompt, 999] for index, prompt in enumerate(prompts)]
        results = [pool.submit(server.infer, "chat_embed", input_ids=[prompt]) for prompt in sent]
    for index, (result, alone) in enumerate(zip(results, chat.embed(prompts), strict=True)):
        if index % 4:
            assert_close(result.result()["embedding"], alone[None])
        else:
            assert "Token id 999" in result.exception().message()
    requests, batches = counts() - before
    assert batches < requests
