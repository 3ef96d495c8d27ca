"""/v1/responses, without stored state: a request brings its whole conversation."""

from typing import Any

from fastapi import APIRouter
from starlette.responses import Response

from llmc.base.errors import LlmcError, brief
from llmc.runtime.requests import GenerateRequest
from llmc.runtime.sampling import SamplingParams
from llmc.serving.openai.bodies import Json, ResponseBody
from llmc.serving.openai.calls import ThisCall
from llmc.serving.openai.keywords import sampling_keywords, schema_of, template_keywords, template_message
from llmc.serving.openai.response_events import ResponseReply

_ROLES = ("system", "developer", "user", "assistant")
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text")

router = APIRouter()


@router.post("/v1/responses")
async def create_response(body: ResponseBody, call: ThisCall) -> Response:
    model = call.models.find(body.model, "generate")
    settings: Json = {}

    def requests() -> list[GenerateRequest]:
        templating = body.model_copy(update={"tools": [*map(_chat_tool, body.tools)]})
        keywords = sampling_keywords(
            model,
            body,
            max_tokens=body.max_output_tokens,
            json_schema=schema_of(body.text.format.type, body.text.format.json_schema, "text"),
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            truncate=body.truncation == "auto" or None,
            parse_response=True,
            **template_keywords(model, templating, body.reasoning.effort, "reasoning"),
        )
        params = SamplingParams.read(keywords)
        settings.update(temperature=params.temperature, top_p=params.top_p)
        return [GenerateRequest(_chat(body), params, stream=True)]

    names = {
        "max_tokens": "max_output_tokens",
        "json_schema": "json_schema" if body.json_schema else "text",
    }
    submission = await call.submit(model, requests, "input", names, body.stream)
    return await ResponseReply(submission, body, settings).response()


def _chat_tool(tool: Json) -> Json:
    """Templates expect a tool as a chat completion has it."""
    function = {key: value for key, value in tool.items() if key != "type" and value is not None}
    return {"type": tool.get("type"), "function": function}


def _chat(body: ResponseBody) -> list[Json]:
    chat: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input:
        message = _message(item)
        last = chat[-1] if chat else {}
        # One turn of the model is several items: its reasoning, its text and each call.
        is_second_text = "content" in message and "content" in last
        if message["role"] == last.get("role") == "assistant" and not is_second_text:
            calls = last.get("tool_calls", []) + message.get("tool_calls", [])
            last |= message | {"tool_calls": calls}
        else:
            chat.append(message)
    return [*map(template_message, chat)]


def _message(item: Json) -> Json:
    match item.get("type") or "message", item:
        case "message", {"role": str(role), "content": content} if role in _ROLES:
            return {"role": role, "content": _content(content)}
        case "function_call", {"call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            return {"role": "assistant", "tool_calls": [call]}
        case "function_call_output", {"call_id": str(call_id), "output": output}:
            return {"role": "tool", "tool_call_id": call_id, "content": _content(output)}
        case "reasoning", _ if isinstance(parts := item.get("content") or [], list):
            text = "".join(part["text"] for part in _content(parts))
            return {"role": "assistant", "reasoning": text or None}
    raise LlmcError(f"`input` has {brief(item)}: not a message, reasoning, function call or its output.")


def _content(content: object) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") in _TEXT_PARTS
        if not (is_text and isinstance(part.get("text"), str)):
            raise LlmcError(f"`input` has the part {brief(part)}, and llmc takes only text.")
    return [{"type": "text", "text": part["text"]} for part in content]
