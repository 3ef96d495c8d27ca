"""The `openai` package, sync and async. It parses every reply into its own types, strictly."""

import asyncio
import json
from typing import Literal

import numpy as np
import pytest

from tests.support import reference
from tests.support.oracles import TOLERANCE

pytestmark = pytest.mark.clients
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "smollm2", "temperature": 0}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY, "strict": True}


@pytest.fixture(scope="module")
def openai():
    import openai

    return openai


@pytest.fixture(scope="module")
def settings(server):
    return {
        "base_url": f"{server.url}/v1",
        "api_key": "none",
        "max_retries": 0,
        "_strict_response_validation": True,
    }


@pytest.fixture(scope="module")
def client(openai, settings):
    with openai.OpenAI(**settings, http_client=openai.DefaultHttpxClient(trust_env=False)) as client:
        yield client


@pytest.fixture(scope="module")
def model(smollm2):
    return reference.reference_model(smollm2)


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(smollm2)


@pytest.fixture(scope="module")
def expected(model, tokenizer):
    """The length of QUESTION, and the first six tokens of transformers' answer."""
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    return len(prompt), tokenizer.decode(reference.greedy(model, prompt, 6))


def test_models(client):
    assert [model.id for model in client.models.list()] == ["smollm2", "reranker"]
    assert client.models.retrieve("smollm2").id == "smollm2"


def test_a_chat_whole_and_streamed(client, expected):
    request = {**GREEDY, "messages": QUESTION, "max_completion_tokens": 6}
    whole = client.chat.completions.create(**request, logprobs=True, top_logprobs=2)
    (choice,) = whole.choices
    assert (whole.usage.prompt_tokens, choice.message.content, choice.finish_reason) == (
        *expected,
        "length",
    )
    assert "".join(entry.token for entry in choice.logprobs.content) == expected[1]
    chunks = list(
        client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == expected[1]
    assert (chunks[-1].usage.completion_tokens, chunks[-1].usage.prompt_tokens_details.cached_tokens) == (
        6,
        32,
    )


def test_a_completion(client, model, tokenizer):
    tokens = reference.greedy(model, tokenizer("Once upon a").input_ids, 4)
    done = client.completions.create(**GREEDY, prompt="Once upon a", max_tokens=4, n=2, logprobs=1)
    assert [choice.text for choice in done.choices] == [tokenizer.decode(tokens)] * 2


def test_a_tool_is_called_and_its_result_goes_back(client):
    messages = [{"role": "user", "content": "What is the weather in Rome?"}]
    request = {**GREEDY, "tools": [{"type": "function", "function": WEATHER}], "parallel_tool_calls": False}
    (choice,) = client.chat.completions.create(**request, messages=messages, tool_choice="required").choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")
    with client.chat.completions.stream(**request, messages=messages, tool_choice="required") as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    answer = client.chat.completions.create(**request, messages=messages, tool_choice="none", max_tokens=4)
    assert answer.choices[0].message.content


def test_answers_are_parsed_into_a_callers_class(client):
    import pydantic

    class Answer(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        certain: bool

    chat = client.chat.completions.parse(**GREEDY, messages=QUESTION, response_format=Answer)
    response = client.responses.parse(**GREEDY, input=QUESTION, text_format=Answer)
    assert isinstance(response.output_parsed, Answer)
    assert chat.choices[0].message.parsed == response.output_parsed


def test_responses(client, expected):
    request = {**GREEDY, "input": QUESTION[0]["content"], "max_output_tokens": 32}
    whole = client.responses.create(**request)
    assert (whole.usage.input_tokens, whole.output_text[: len(expected[1])]) == expected
    with client.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == stream.get_final_response().output_text == whole.output_text
    tools = {
        "tools": [{"type": "function", **WEATHER}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
    }
    with client.responses.stream(**request | {"max_output_tokens": 64}, **tools) as stream:
        (call,) = stream.get_final_response().output
    assert (call.type, call.name, list(json.loads(call.arguments))) == (
        "function_call",
        "weather",
        ["city"],
    )


def test_embeddings(openai, settings, model, tokenizer):
    state = reference.forward(model, tokenizer("Hello there").input_ids).hidden_states[-1][0, -1, :16]
    # its own types have no place for the base64 it asks
    lenient = settings | {"_strict_response_validation": False}
    with openai.OpenAI(**lenient, http_client=openai.DefaultHttpxClient(trust_env=False)) as client:
        for form in {}, {"encoding_format": "float"}:
            reply = client.embeddings.create(
                model="smollm2", input=["a", "Hello there"], dimensions=16, **form
            )
            np.testing.assert_allclose(reply.data[1].embedding, state / state.norm(), atol=TOLERANCE)


def test_errors_become_its_own_exceptions(openai, client):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="absent", messages=QUESTION)
    with pytest.raises(openai.BadRequestError) as refused:
        client.chat.completions.create(model="smollm2", messages=QUESTION, top_p=7)
    assert refused.value.param == "top_p"


def test_async_streams_side_by_side(openai, settings, expected):
    async def ask(client):
        stream = await client.chat.completions.create(
            **GREEDY, messages=QUESTION, max_tokens=6, stream=True
        )
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    async def main():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(**settings, http_client=http) as client:
            return await asyncio.gather(*(ask(client) for _ in range(8)))

    assert asyncio.run(main()) == [expected[1]] * 8
