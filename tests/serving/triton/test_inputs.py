from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmc import LlmcError
from llmc.runtime.sampling import SamplingParams
from llmc.serving.triton.inputs import read_parameters


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"temperature": "0.1", "max_tokens": "100"}, {"temperature": 0.1, "max_tokens": 100}),
        ({"ignore_eos": "False", "truncate": "true"}, {"ignore_eos": False, "truncate": True}),
        ({"max_tokens": 16.0, "seed": "None", "top_k": "-1"}, {"max_tokens": 16, "top_k": -1}),
        (
            {"seed": "9007199254740993", "stop_token_ids": "[2, 3]"},
            {"seed": 2**53 + 1, "stop_token_ids": [2, 3]},
        ),
        ({"stop": "5", "lora_name": "7"}, {"stop": ["5"], "adapter": "7"}),
        ({"n": "2", "best_of": 2, "skip_special_tokens": "true", "logit_bias": None}, {"n": 2}),
        ({"regex": "42", "logit_bias": '{"5": -1}'}, {"regex": "42", "logit_bias": {5: -1}}),
        ({"chat_template_kwargs": '{"Name": "Ada"}'}, {"chat_template_kwargs": {"Name": "Ada"}}),
        (
            {"structured_outputs": '{"choice": ["A"], "json": null, "disable_fallback": false}'},
            {"choices": ["A"]},
        ),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
    ],
)
def test_parameters_as_vllm_clients_send_them(sent, meant):
    assert SamplingParams.read(read_parameters(sent)) == SamplingParams(**meant)


@pytest.mark.parametrize(
    "sent",
    [
        {"best_of": 4},
        {"skip_special_tokens": "false"},
        {"structured_outputs": {"regex": "a", "whitespace_pattern": " "}},
        {"structured_outputs": {"regex": "a"}, "regex": "b"},
        {"lora_name": "a", "adapter": "b"},
        {"max_tokens": "1.5"},
        {"temperature": "nan"},
        {"temperature": float("inf")},
        {"ignore_eos": "yes"},
        {"structured_outputs": "{}"},
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(sent):
    with pytest.raises(LlmcError, match=next(iter(sent))):
        SamplingParams.read(read_parameters(sent))


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
NAMES = st.sampled_from(
    [*vars(SamplingParams()), "structured_outputs", "lora_name", "best_of", "bad_words"]
)


@given(st.dictionaries(NAMES, SCALARS | SCALARS.map(str) | st.lists(SCALARS, max_size=2), max_size=3))
def test_any_parameters_are_read_or_refused(sent):
    with suppress(LlmcError):
        assert SamplingParams.read(read_parameters(sent)).n >= 1
