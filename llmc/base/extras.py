"""Optional dependencies, imported when first needed."""

from importlib import import_module
from types import ModuleType

from llmc.base.errors import LlmcError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra of llmc provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise LlmcError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            f"Install llmc's `{extra}` extra: pip install '.[{extra}]' in llmc's checkout."
        ) from None
