"""Loaded by schemathesis. Most of its bodies get a model that exists, and none asks for a long answer."""

import schemathesis

LIMITS = {
    "/v1/completions": "max_tokens",
    "/v1/chat/completions": "max_tokens",
    "/v1/responses": "max_output_tokens",
}


@schemathesis.hook
def before_call(context, case, options):
    body = case.body
    if not isinstance(body, dict):
        return
    if isinstance(body.get("model"), str | None):
        body["model"] = "reranker" if case.path.endswith(("rerank", "classify")) else "smollm2"
    if case.path in LIMITS and body.get(LIMITS[case.path]) is None:
        body[LIMITS[case.path]] = 2
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "n"):
        if type(body.get(name)) in (int, float) and 2 < body[name] <= 1 << 31:
            body[name] = 2
