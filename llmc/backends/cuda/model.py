"""The former name of `Resident`."""

from llmc.backends.cuda.resident import Resident as Model

__all__ = ["Model"]
