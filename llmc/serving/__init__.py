"""The servers, and what they share."""

from llmc.serving.triton import open_model  # stored Triton repositories import it from here

__all__ = ["open_model"]
