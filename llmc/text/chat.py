"""Chat messages, checked and rendered with the model's template."""

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llmc.base.errors import LlmcError, brief

if TYPE_CHECKING:
    from llmc.text.template_sandbox import BoundedTemplate

_EXAMPLE = '{"role": "user", "content": "Hello"}'


class ChatTemplate:
    """Compiled at first use, so that a broken template costs an engine only its chats."""

    def __init__(self, source: str | None, special_tokens: dict[str, str]):
        self._source = source
        self._variables = {**special_tokens, "tools": None, "documents": None}

    def render(self, messages: object, add_generation_prompt: bool) -> str:
        turn = {"messages": _plain_messages(messages), "add_generation_prompt": add_generation_prompt}
        try:
            return self._template.render(self._variables | turn)
        except LlmcError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise LlmcError(
                f"The model's chat template failed{line} ({type(error).__name__}: {str(error)[:200]}). "
                "Check that the messages have the form it expects, or pass the prompt as text."
            ) from None

    @cached_property
    def _template(self) -> "BoundedTemplate":
        if not self._source:
            raise LlmcError(
                "This model has no chat template. Pass the prompt as text, or put a chat_template.jinja "
                "in the checkpoint and build again."
            )
        from llmc.text.template_sandbox import BoundedTemplate

        return BoundedTemplate(self._source)


def _plain_messages(messages: object) -> list[dict[str, Any]]:
    """A copy made of JSON's types alone, so that a template reaches no method of the caller's objects."""
    if not isinstance(messages, list | tuple) or not messages:
        raise LlmcError(f"A chat is a list of one or more messages like {_EXAMPLE}, not {brief(messages)}.")
    try:
        plain = json.loads(json.dumps(messages))
    except (TypeError, ValueError, RecursionError) as error:
        raise LlmcError(f"Chat messages may hold only what JSON can: {error}.") from None
    for index, message in enumerate(plain):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise LlmcError(f'Message {index} needs a "role", as in {_EXAMPLE}, but is {brief(message)}.')
        content = message.get("content")
        if not isinstance(content, str | list) and not (content is None and message.get("tool_calls")):
            raise LlmcError(f'Message {index} needs text as its "content", not {brief(content)}.')
    return [{key: value for key, value in message.items() if value is not None} for message in plain]
