"""What an adapter changes before tracing: whole tensors that it replaces, and the config with them."""

from llmc.core.adapter import Adapter
from llmc.core.errors import LlmcError
from llmc.core.weights import Weight
from llmc.graphs.config import Config


def apply_replacements(
    adapter: Adapter, config: Config, tensors: dict[str, Weight]
) -> tuple[Config, dict[str, Weight]]:
    raise LlmcError("Adapters are not implemented yet.")
