"""A real checkpoint against transformers."""

import pytest
import transformers

import llmc
from tests.support import reference

CHAT = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = "def fibonacci(n):"


def test_greedy_tokens_and_text_equal_those_of_transformers(smollm2, built):
    model, tokenizer = (
        reference.reference_model(smollm2),
        transformers.AutoTokenizer.from_pretrained(smollm2),
    )
    inputs = [
        tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt"),
        tokenizer(TEXT, return_tensors="pt"),
    ]
    expected = [
        model.generate(**one, max_new_tokens=24, do_sample=False)[0, one.input_ids.shape[1] :]
        for one in inputs
    ]
    with llmc.load(built(smollm2), kv_cache_tokens=1024) as engine:
        answer, code = engine.generate([CHAT, TEXT], max_tokens=24)
        streamed = "".join(delta.text for delta in engine.stream(CHAT, max_tokens=24))
    assert [answer.token_ids, code.token_ids] == [tokens.tolist() for tokens in expected]
    assert answer.text == streamed == tokenizer.decode(expected[0], skip_special_tokens=True)
    assert (answer.finish_reason, code.finish_reason) == ("stop", "length")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_greedy_tokens_on_a_gpu(smollm2, built, dtype):
    prompt = transformers.AutoTokenizer.from_pretrained(smollm2)(TEXT).input_ids
    with llmc.load(built(smollm2, "cuda", dtype), kv_cache_tokens=1024) as engine:
        (completion,) = engine.generate(prompt, max_tokens=12, ignore_eos=True)
    assert completion.token_ids == reference.greedy(reference.reference_model(smollm2), prompt, 12)
