"""Plain values to and from the objects of Triton's Python backend. Importable only inside the server."""

import traceback
from typing import Any

import triton_python_backend_utils as triton

from llmc.base.errors import LlmcError, QueueFull
from llmc.base.files import parse_json
from llmc.serving.triton.reply import EngineFailure
from llmc.weights.recipes import Array

_CODES = {QueueFull: "UNAVAILABLE", EngineFailure: "INTERNAL"}


def inputs_of(request: Any) -> dict[str, Array]:
    """Copies, since a request's own memory is shared with the server."""
    return {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}


def parameters_of(request: Any) -> dict[str, Any]:
    """The request's parameters, without those meant for Triton itself."""
    try:
        given = parse_json(request.parameters(), "The request's parameters")
    except UnicodeDecodeError:
        raise LlmcError("The request's parameters are not valid UTF-8.") from None
    return {name: value for name, value in given.items() if not name.startswith("triton_")}


def response(outputs: dict[str, Array]) -> Any:
    return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])


def error_response(code: str, message: str) -> Any:
    error = triton.TritonError(_encodable(message), getattr(triton.TritonError, code))
    return triton.InferenceResponse(error=error)


def explain(error: Exception) -> tuple[str, str]:
    """Triton's name for the kind of error, and the message. An unexpected one is also logged."""
    if isinstance(error, LlmcError):
        return _CODES.get(type(error), "INVALID_ARG"), str(error)
    log("".join(traceback.format_exception(error)))
    return "INTERNAL", f"{type(error).__name__}: {error}"


def log(message: str) -> None:
    triton.Logger.log_error(_encodable(f"[llmc] {message}"))


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
