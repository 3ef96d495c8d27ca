"""From the protocol's parameters and messages to the runtime's."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from llmc.serving.openai.bodies import GenerationBody, Json, Message, ResponseFormat, Sampling, Templating
from llmc.serving.openai.errors import ApiError
from llmc.serving.openai.models import ServedModel


def sampling_keywords(
    model: ServedModel,
    body: GenerationBody,
    length: int | None = None,
    **own: Any,
) -> Json:
    """What the request gives, over the checkpoint's defaults, over the protocol's.

    `length` is the route's default for `max_tokens`, and `own` what the route has read from the body.
    """
    given = {name: getattr(body, name) for name in Sampling.model_fields}
    given["logit_bias"] = body.logit_bias or None
    if body.json_schema is not None and own.get("json_schema") is not None:
        raise ApiError(400, "`json_schema` and a format for the response cannot both hold.", "json_schema")
    keywords = {"temperature": 1.0, "max_tokens": length, **model.runtime.manifest.sampling_defaults}
    keywords |= {name: value for name, value in (*given.items(), *own.items()) if value is not None}
    if keywords.get("top_p") == 0:  # the protocol's way to ask for the likeliest token
        keywords |= {"top_p": 1.0, "top_k": 1}
    return keywords | {"adapter": model.adapter}


def template_keywords(
    model: ServedModel,
    body: Templating,
    effort: str | None = None,
    name: str = "",
) -> Json:
    """`name` is the parameter that gave the `effort` of reasoning."""
    variables = dict(body.chat_template_kwargs)
    if not body.add_generation_prompt:
        variables["add_generation_prompt"] = False
    if effort is not None:
        templates = "".join(model.tokenizer().chat.sources.values())
        if "reasoning_effort" in templates:
            variables["reasoning_effort"] = effort
        elif "enable_thinking" in templates and effort == "none":
            variables["enable_thinking"] = False
        else:
            raise ApiError(400, f"`{name}` is not supported by this model's chat template.", name)
    if any(tool.get("type") != "function" for tool in body.tools):
        raise ApiError(400, 'Each of `tools` must have the type "function".', "tools")
    return {
        "tools": body.tools or None,
        "chat_template_kwargs": variables or None,
        "continue_final_message": body.continue_final_message,
    }


def schema_of(kind: str, schema: Json | None, name: str) -> Json | None:
    if kind == "json_schema" and schema is None:
        raise ApiError(400, f'`{name}` has the type "json_schema", but no schema.', name)
    return {"text": None, "json_object": {"type": "object"}, "json_schema": schema}[kind]


def format_schema(given: ResponseFormat | None) -> Json | None:
    if given is None:
        return None
    schema = given.json_schema.json_schema if given.json_schema else None
    return schema_of(given.type, schema, "response_format")


def chat_of(messages: Sequence[Message]) -> list[Json]:
    return [template_message(message.model_dump()) for message in messages]


def template_message(message: Json) -> Json:
    """Templates know no developer, want a text beside a call, and take its arguments as a mapping."""
    message = message | {"role": "system"} if message["role"] == "developer" else dict(message)
    if message["role"] == "assistant" and message.get("content") is None:
        message["content"] = ""
    message["tool_calls"] = [*map(_template_call, message.get("tool_calls") or ())] or None
    return message


def _template_call(call: Json) -> Json:
    function = call.get("function")
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        with suppress(ValueError, RecursionError):  # a model may have written anything
            return call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
    return call
