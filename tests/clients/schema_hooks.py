"""Loaded by schemathesis. Most of its bodies get a model that exists, and none asks for a long answer."""

import random

import schemathesis

LIMITS = {
    "/v1/completions": "max_tokens",
    "/v1/chat/completions": "max_tokens",
    "/v1/responses": "max_output_tokens",
}
PROMPTS = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hello"}]},
    "/v1/responses": {"input": "Hello"},
}


@schemathesis.hook
def before_call(context, case, options):
    body = case.body
    if not isinstance(body, dict):
        return
    # Among dozens of random fields one is nearly always refused, so half of the bodies that fit the schema
    # keep only a few, beside a real prompt, and reach the engine.
    draw = random.Random(ascii(body))
    if case.path in PROMPTS and case.meta.generation.mode.is_positive and draw.random() < 0.5:
        body = case.body = PROMPTS[case.path] | dict(draw.sample(list(body.items()), min(3, len(body))))
    if isinstance(body.get("model"), str | None):
        body["model"] = "reranker" if case.path.endswith(("rerank", "classify")) else "smollm2"
    if case.path in LIMITS and body.get(LIMITS[case.path]) is None:
        body[LIMITS[case.path]] = 2
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n"):
        if type(body.get(name)) in (int, float) and 2 < body[name] <= 1 << 31:
            body[name] = 2
