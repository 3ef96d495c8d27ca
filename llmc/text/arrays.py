"""Prompts that are numbers: token ids, or input embeddings."""

import hashlib
from typing import Any

import numpy as np

from llmc.base.errors import LlmcError, brief
from llmc.weights.recipes import Array


def read_array(given: Any, width: int) -> tuple[list[int], Array | None]:
    """The tokens, and the embeddings if those were given. `width` is the model's hidden size."""
    if hasattr(given, "detach"):  # a torch tensor
        given = (given.float() if given.is_floating_point() else given).detach().cpu()
        given = given.numpy()
    try:
        # An array of a list of strings would give each the room of the longest.
        has_text = isinstance(given, list | tuple) and str in set(map(type, given))
        array = np.asarray(None if has_text else given)
    except (ValueError, OverflowError):
        array = np.asarray(None)
    if array.ndim > 1 and len(array) == 1 and (array.ndim == 3 or array.dtype.kind in "iu"):
        array = array[0]  # a batch of one, as tokenizers and models give it
    if array.ndim == 1 and (array.dtype.kind in "iu" or not len(array)):
        return array.tolist(), None
    if array.ndim != 2 or "float" not in array.dtype.name:
        raise LlmcError(
            "A prompt is a string, a list of token ids, a list of chat messages, a [tokens, hidden] "
            f"float array or, except to generate, a tuple of two strings, not {brief(given)}."
        )
    if array.shape[1] != width:
        raise LlmcError(f"Input embeddings must be {width} wide, not {array.shape[1]}.")
    with np.errstate(over="ignore"):
        embeds = array.astype(np.float32, order="C")
    if not np.isfinite(embeds).all():
        raise LlmcError("The input embeddings hold NaN or infinity.")
    hashes = (int.from_bytes(hashlib.sha256(row).digest()[:8]) for row in embeds)
    return [-1 - (value >> 1) for value in hashes], embeds
