"""A golden and its file: one JSON object with a version and a checksum, whose arrays are in base64."""

import base64
import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from llmc.base.errors import LlmcError, brief
from llmc.base.files import read_json
from llmc.base.records import checksum, from_json
from llmc.base.version import VERSION
from llmc.format.manifest import Manifest
from llmc.format.options import DTYPE_NAMES, POOLINGS, QUANTIZATIONS
from llmc.golden.case import Case
from llmc.golden.sketch import SKETCH_WIDTH, TOP_TOKENS

FORMAT = "llmc-golden"
FORMAT_VERSION = 1
MAX_PROMPTS = 64
MAX_NEW_TOKENS = 64
_TOKEN_LISTS = ("prompt", "continuation", "positions")
_HEADER = ("model", "source", "versions", "tensors")


@dataclass(frozen=True)
class Model:
    """What an engine must share with a golden to be compared with it at all."""

    architecture: str
    layers: int
    hidden_size: int
    vocab_size: int
    labels: int

    @staticmethod
    def of(manifest: Manifest) -> "Model":
        labels = len(manifest.classifier.labels) if manifest.classifier else 0
        return Model(manifest.architecture, manifest.layers, manifest.hidden_size, manifest.vocab_size, labels)


@dataclass(frozen=True)
class Source:
    """What computed the outputs, and how exactly."""

    kind: str  # transformers, remote-code, composed or engine
    name: str
    adapter: str | None
    dtype: str
    quantization: str | None
    quantized_for: str | None = None  # the target, where llmc rounded the weights
    rounds_activations: bool = False
    rounds_cache: bool = False

    @staticmethod
    def of(manifest: Manifest) -> "Source":
        adapter = manifest.options.get("lora")
        return Source(
            "engine",
            short_name(manifest.source),
            adapter and short_name(adapter),
            manifest.dtype,
            manifest.quantization,
            manifest.target if manifest.options.get("quantize") else None,
            manifest.rounds_activations,
            manifest.kv_dtype == "fp8",
        )


@dataclass(frozen=True)
class Golden:
    model: Model
    source: Source
    versions: dict[str, str]
    tensors: dict[str, str]  # CRC-32 of each checkpoint tensor
    cases: list[Case]


def short_name(model: str) -> str:
    """A hub id, or a folder without the path to it, which means nothing where the golden is committed."""
    path = Path(model).expanduser()
    return path.resolve().name if path.is_absolute() or path.exists() else model


def _stored_type(name: str) -> str:
    return "<i4" if name == "top_tokens" else "<f4"


def encode(golden: Golden) -> bytes:
    def stored(name: str, value: Any) -> Any:
        return value if name in _TOKEN_LISTS else base64.b64encode(value.astype(_stored_type(name)).tobytes()).decode()

    def lines(items: list[str]) -> str:
        return "\n" + ",\n".join(items) + "\n"

    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(golden)}
    cases = [{name: stored(name, value) for name, value in case.items()} for case in content.pop("cases")]
    content["checksum"] = checksum({**content, "cases": cases})
    # A line for each key and each case, so that a review shows what a new recording changed.
    header = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
    return ("{" + lines([*header, f'"cases": [{lines([json.dumps(case) for case in cases])}]']) + "}\n").encode()


def read_golden(path: Path) -> Golden:
    try:
        content = read_json(path)
    except LlmcError as error:
        raise LlmcError(f"{error} Give a whole file from `llmc golden record`.") from None
    if content.get("format") != FORMAT:
        raise LlmcError(f"{path} is not an llmc golden. Make one with `llmc golden record MODEL -o GOLDEN`.")
    if content.get("format_version") != FORMAT_VERSION:
        raise LlmcError(
            f"{path} has golden format version {brief(content.get('format_version'))}, and llmc {VERSION} "
            f"reads version {FORMAT_VERSION}. Upgrade llmc, or record the golden again."
        )
    try:
        if content.get("checksum") != checksum(content):
            raise ValueError("its checksum differs")
        return _decode(content)
    except (ValueError, TypeError, RecursionError) as error:
        raise LlmcError(f"{path} is damaged: {error}. Restore it, or record it again.") from None


def _expect(sound: object, key: str) -> None:
    if not sound:
        raise ValueError(f"`{key}` is missing or malformed")


def _decode(content: dict[str, Any]) -> Golden:
    header = from_json(Golden, {key: content.get(key) for key in _HEADER} | {"cases": []})
    model, source = header.model, header.source
    _expect(min(model.layers, model.hidden_size, model.vocab_size) > 0 and model.labels >= 0, "model")
    _expect(source.dtype in DTYPE_NAMES[1:] and source.quantization in (None, *QUANTIZATIONS), "source")
    _expect(isinstance(content.get("cases"), list) and 0 < len(content["cases"]) <= MAX_PROMPTS, "cases")
    return replace(header, cases=[_case(stored, model) for stored in content["cases"]])


def _case(stored: Any, model: Model) -> Case:
    def numbers(key: str, end: int) -> list[int]:
        values = stored.get(key)
        _expect(isinstance(values, list) and all(type(value) is int and 0 <= value < end for value in values), key)
        return list(values)

    def array(key: str, *shape: int) -> Any:
        _expect(isinstance(stored.get(key), str) and stored[key].isascii(), key)
        data = base64.b64decode(stored[key], validate=True)
        _expect(len(data) == 4 * math.prod(shape), key)
        values = np.frombuffer(data, _stored_type(key)).reshape(shape)
        _expect(np.isfinite(values).all(), key)
        return values

    _expect(isinstance(stored, dict), "cases")
    prompt, continuation = numbers("prompt", model.vocab_size), numbers("continuation", model.vocab_size)
    _expect(prompt, "prompt")
    _expect(len(continuation) <= MAX_NEW_TOKENS, "continuation")
    positions = numbers("positions", len(prompt) + max(len(continuation) - 1, 0))
    _expect(positions == sorted(set(positions)) and len(prompt) - 1 in positions, "positions")
    steps, best = len(continuation), min(TOP_TOKENS, model.vocab_size)
    tokens = array("top_tokens", steps, best)
    _expect(((tokens >= 0) & (tokens < model.vocab_size)).all(), "top_tokens")
    return Case(
        prompt,
        continuation,
        positions,
        taps=array("taps", 1 + model.layers, len(positions), SKETCH_WIDTH),
        hidden=array("hidden", positions.index(len(prompt) - 1) + 1, SKETCH_WIDTH),
        embeddings=array("embeddings", len(POOLINGS), SKETCH_WIDTH),
        logits=array("logits", steps, SKETCH_WIDTH),
        top_tokens=tokens,
        top_logprobs=array("top_logprobs", steps, best + 1),
        scores=array("scores", model.labels),
    )
