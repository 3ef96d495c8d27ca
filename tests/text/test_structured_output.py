"""Constrained answers of a whole engine, with random weights."""

import json
import random

import jsonschema
import pytest

import llmc
from tests.support.tokenizers import CHAT

LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -20, "maximum": 300, "multipleOf": 5},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1.5},
    {"type": "string", "minLength": 1, "maxLength": 4},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"enum": ["漢", 'a "b"', 3, None]},
    {"const": {"a": [1]}},
    {"$ref": "#/$defs/chain"},
]
CHAIN = {"anyOf": [{"const": 0}, {"type": "array", "items": {"$ref": "#/$defs/chain"}, "maxItems": 1}]}


def random_schema(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    first, second = (random_schema(rng, rng.randrange(depth)) for _ in range(2))
    fields = {"properties": {"a": first, "é b": second}, "required": ["a"], "additionalProperties": False}
    return rng.choice(
        [
            {"type": "object", **fields},
            {"type": "array", "items": first, "minItems": 1, "maxItems": 3},
            {"type": "array", "prefixItems": [first, second], "items": False},
            {"anyOf": [first, second]},
        ]
    )


@pytest.fixture(scope="module")
def engine(built, talking):
    with llmc.load(built(talking("llama")), threads=1, kv_cache_tokens=8192) as engine:
        yield engine


def test_500_sampled_answers_validate_or_run_out_of_tokens(engine):
    rng, whole = random.Random(0), 0
    for seed in range(25):
        schema = random_schema(rng, 3) | {"$defs": {"chain": CHAIN}}
        for answer in engine.generate(
            CHAT, json_schema=schema, n=20, temperature=1.0, seed=seed, max_tokens=48
        ):
            if answer.finish_reason != "length":
                jsonschema.validate(
                    json.loads(answer.text), schema, format_checker=jsonschema.FormatChecker()
                )
                whole += 1
    assert whole > 400


def test_special_token_as_a_stop_string_ends_the_answer(engine):
    (answer,) = engine.generate("the", stop="<unk>", logit_bias={0: 100}, max_tokens=5)
    assert (answer.text, answer.token_ids, answer.finish_reason) == ("", [0], "stop")
