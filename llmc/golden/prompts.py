"""Chooses a golden's prompts, and the positions in them at which every layer's output is kept."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from llmc.base.errors import LlmcError, errors_about, warn
from llmc.format.manifest import Manifest
from llmc.golden.golden_file import MAX_PROMPTS
from llmc.ops import Attention, PagedAttention, op_of
from llmc.text.prompts import PromptReader

_EDGES = (16, 64, 128)  # of cache blocks and attention tiles
_LENGTHS = (5, 14, 62, 135)  # decoding crosses the first two edges, and a prefill crosses all
_MAX_WINDOW = 8192
_LONG_PROMPT = 1024
_KEPT_POSITIONS = 100  # over all prompts; each takes 176 bytes a layer


@dataclass(frozen=True)
class Task:
    """One prompt for a reference to run."""

    prompt: list[int]
    new_tokens: int
    positions: list[int]


def attention_windows(graphs: Iterable[ir.Graph]) -> list[int]:
    ops = (op_of(node) for graph in graphs for node in graph if node.op_type.endswith("Attention"))
    return sorted({op.window for op in ops if isinstance(op, Attention | PagedAttention) and op.window})


def plan_tasks(
    manifest: Manifest, windows: list[int], reader: PromptReader, given: Mapping[str, Any] | None, new_tokens: int
) -> list[Task]:
    """`given` holds the user's prompts, under the names that messages call them by."""
    head = next(head for head in ("generate", "classify", "hidden") if head in manifest.heads)
    if head != "generate":
        new_tokens = 0
    if given is None:
        prompts = _default_prompts(manifest, windows, manifest.max_seq_len - min(new_tokens, 2))
    elif 0 < len(given) <= MAX_PROMPTS:
        prompts = [_tokens(reader, head, name, prompt) for name, prompt in given.items()]
    else:
        raise LlmcError(f"A golden holds 1 to {MAX_PROMPTS} prompts, and the input has {'more' if given else 'none'}.")
    tasks = []
    for prompt in prompts:
        # The reference has no cache, so each new token costs it a pass over the whole prompt.
        count = min(new_tokens, manifest.max_seq_len - len(prompt), 2 if len(prompt) > _LONG_PROMPT else new_tokens)
        quota = max(4, _KEPT_POSITIONS // len(prompts))
        tasks.append(Task(prompt, count, _positions(len(prompt), count, [*windows, *_EDGES], quota)))
    return tasks


def _tokens(reader: PromptReader, head: str, name: str, given: Any) -> list[int]:
    with errors_about(name):
        prompt = reader.read(given, head)
        reader.score_position(prompt)
    return prompt.tokens


def _default_prompts(manifest: Manifest, windows: list[int], room: int) -> list[list[int]]:
    lengths = [*_LENGTHS]
    for window in windows:
        if window > _MAX_WINDOW and window + 2 <= room:
            warn(f"No default prompt crosses the attention window of {window} tokens. Give a longer one with --input.")
        elif max(lengths) < window + 2 <= room:
            lengths.append(window + 8)
    # Both ends of a vocabulary hold special tokens, some of which were never trained.
    low, high = min(256, manifest.vocab_size // 32), max(manifest.vocab_size * 9 // 10, 1)
    prompts = []
    for length in sorted({max(1, min(length, room)) for length in lengths}):
        noise = np.frombuffer(hashlib.shake_128(f"prompt {length}".encode()).digest(4 * length), "<u4")
        prompts.append((low + noise % (high - low)).tolist())
        if manifest.classifier and manifest.classifier.append is not None:
            prompts[-1][-1] = manifest.classifier.append
    return prompts


def _positions(length: int, new_tokens: int, edges: list[int], quota: int) -> list[int]:
    """The prompt's last token and the last decoded ones, then each side of an edge, then an even spread."""
    decoded = range(length, length + new_tokens - 1)[-(quota // 2) :]
    near = [edge + offset for edge in edges for offset in (0, 1, -1) if edge + offset < length]
    wanted = list(dict.fromkeys([length - 1, *decoded, 0, *near]))[:quota]
    spread = np.linspace(0, length - 1, quota - len(wanted) + 2).astype(int).tolist()
    return sorted({*wanted, *spread[1:-1]})
