"""Runs a checkpoint's reference implementation: `python recorder.py FOLDER`.

It reads FOLDER/request.json, and writes there N.npz for task N and result.json. It imports nothing of llmc and
works on transformers 4 and 5, so it runs in whatever environment a checkpoint's own code needs.
"""

from __future__ import annotations

import json
import platform
import sys
import uuid
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

_WEIGHT_FILES = ("model*.safetensors", "gptq_model*.safetensors", "pytorch_model*.bin")
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """The codes in each int32, lowest first, along a new last axis."""
    return (packed[..., None] >> torch.arange(0, 32, bits, dtype=torch.int32)) & (2**bits - 1)


def _dequantize_integers(parts: dict[str, torch.Tensor], settings: dict[str, Any]) -> torch.Tensor:
    scales = parts["scales"].float()
    bits = 32 * parts["qzeros"].shape[1] // scales.shape[1]
    codes, zeros = _unpack(parts["qweight"], bits), _unpack(parts["qzeros"], bits)
    if codes.shape[1] == scales.shape[1]:  # GPTQ packs along the inputs, and AWQ along the outputs
        codes, zeros = codes.transpose(1, 2).flatten(0, 1), (zeros + settings["zero_offset"]) % 2**bits
    else:
        codes, zeros = codes[..., _AWQ_ORDER].flatten(1), zeros[..., _AWQ_ORDER]
    size = settings["group_size"]
    groups = parts.get("g_idx", torch.arange(len(codes)) // (size if size > 0 else len(codes))).long()
    return ((codes - zeros.flatten(1)[groups]) * scales[groups]).T.contiguous()


def _dequantized(request: dict[str, Any], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """Quantised weights as plain ones, since the libraries that load them each want a GPU or round activations."""
    modules: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in _stored(request).items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = tensor
    state = {}
    for module, parts in modules.items():
        if "qweight" in parts:
            parts["weight"] = _dequantize_integers(parts, request["quantization"])
        elif (scale := parts.get("weight_scale", parts.get("weight_scale_inv"))) is not None:
            parts["weight"] = parts["weight"].float() * scale.float().reshape(-1, 1)
        state.update({f"{module}.{part}": parts.pop(part).to(dtype) for part in ("weight", "bias") if part in parts})
    return state


def _stored(request: dict[str, Any]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for file in next(filter(None, (sorted(Path(request["folder"]).glob(form)) for form in _WEIGHT_FILES))):
        tensors.update(torch.load(file, "cpu", weights_only=True) if file.suffix == ".bin" else load_file(file))
    return tensors


def _own_code(folder: str, module: str) -> ModuleType:
    """The folder as a package. transformers 4 would import a copy, which lacks the imports of its imports."""
    package = ModuleType(f"checkpoint_{uuid.uuid4().hex}")
    package.__path__ = [folder]
    sys.modules[package.__name__] = package
    setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return import_module(f"{package.__name__}.{module}")
    finally:
        sys.dont_write_bytecode = setting


def _load(request: dict[str, Any]) -> torch.nn.Module:
    folder, dtype = request["folder"], getattr(torch, request["dtype"])
    module, _, name = request["class"].rpartition(".")
    model_class = getattr(_own_code(folder, module) if module else transformers, name)
    config = model_class.config_class.from_dict(request["config"])
    options = {"config": config, "attn_implementation": "eager", "output_loading_info": True}
    options["torch_dtype" if transformers.__version__.startswith("4.") else "dtype"] = dtype
    if request["device"] not in (None, "cpu"):
        options["device_map"] = request["device"]
    if request["quantization"] is not None:
        folder, options["state_dict"] = None, _dequantized(request, dtype)
    model, loading = model_class.from_pretrained(folder, **options)
    # transformers fills what it misses with random numbers, which would make a golden of nothing.
    missing = [name for name in loading["missing_keys"] if name not in request["replaced"] and "inv_freq" not in name]
    if missing:
        raise ValueError(f"{model_class.__name__} finds no weights for {', '.join(sorted(missing)[:5])}")
    if request["adapter"]:
        from peft import PeftModel

        if request["vocab_size"] != model.get_input_embeddings().weight.shape[0]:
            model.resize_token_embeddings(request["vocab_size"])
        model = PeftModel.from_pretrained(model, request["adapter"]).get_base_model()
    return model.eval()


class Reference:
    """A model, with hooks that keep the residual stream as each layer leaves it."""

    def __init__(self, request: dict[str, Any]) -> None:
        self.request, model = request, _load(request)
        name = next(
            name for name, _ in model.named_modules() if f".{name}".endswith(".layers") and "decoder" not in name
        )
        body = model.get_submodule(name.rpartition(".")[0])
        self.model = model if request["head"] != "none" else body
        self.device = next(body.parameters()).device
        self.taps: list[torch.Tensor] = []
        self.kept: list[int] = []
        self.logit_rows = 1
        body.layers[0].register_forward_pre_hook(self._tap_input, with_kwargs=True)
        for layer in body.layers:
            layer.register_forward_hook(lambda module, args, out: self._tap(out if torch.is_tensor(out) else out[0]))
        body.register_forward_hook(lambda module, args, out: setattr(self, "hidden", out[0][0]))
        if request["head"] == "language":  # the logits of a whole long prompt would take gigabytes
            head = model.get_output_embeddings()
            head.register_forward_pre_hook(lambda module, args: args[0][:, -self.logit_rows :])
        if request["head"] == "eos_classifier":
            stored = _stored(request)
            self.classifier = [stored[f"classification_head.{part}"].float() for part in ("weight", "bias")]

    def _tap_input(self, module: torch.nn.Module, args: Any, keywords: Any) -> None:
        self._tap(args[0] if args else keywords["hidden_states"])

    def _tap(self, state: torch.Tensor) -> None:
        self.taps.append(state[0, self.kept].float().cpu())

    def _forward(self, tokens: list[int], kept: list[int]) -> torch.Tensor:
        """The model's first output. No cache is used, so that the reference shares no fault with a cached path."""
        self.taps, self.kept = [], kept
        ids = torch.tensor([tokens], device=self.device)
        no_cache = {"use_cache": False} if self.request["causal"] else {}
        return self.model(input_ids=ids, attention_mask=torch.ones_like(ids), **no_cache)[0][0].float().cpu()

    @torch.no_grad()
    def run(self, prompt: list[int], new_tokens: int, positions: list[int]) -> dict[str, Any]:
        tokens, head = list(prompt), self.request["head"]
        self.logit_rows = max(new_tokens, 1)
        for _ in range(new_tokens - 1):
            tokens.append(int(self._forward(tokens, [])[-1].argmax()))
        output = self._forward(tokens, positions)
        hidden = self.hidden[: len(prompt)].float().cpu()  # type: ignore[attr-defined]
        logits, scores = torch.zeros(0, self.request["vocab_size"]), torch.zeros(0)
        if head == "language":
            logits = output
            tokens.append(int(logits[-1].argmax()))
        elif head == "eos_classifier":
            end = max(index for index, token in enumerate(prompt) if token in self.request["markers"])
            scores = torch.nn.functional.linear(hidden[end], *self.classifier)
        elif head != "none":
            scores = output.reshape(-1)
        parts = {"taps": torch.stack(self.taps), "hidden": hidden, "logits": logits, "scores": scores}
        return {"continuation": tokens[len(prompt) :], **{name: part.numpy() for name, part in parts.items()}}


def record(folder: Path) -> None:
    """A failure goes into result.json too, as one line for llmc to explain."""
    request = json.loads((folder / "request.json").read_text())
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    packages = ["torch", "transformers", *(["peft"] if request["adapter"] else [])]
    result: dict[str, Any]
    try:
        reference = Reference(request)
        for index, task in enumerate(request["tasks"]):
            np.savez(folder / f"{index}.npz", **reference.run(**task))
        result = {"versions": {"python": platform.python_version(), **{p: metadata.version(p) for p in packages}}}
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        result = {"error": f"on transformers {transformers.__version__} with {type(error).__name__}: {cause}"}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    record(Path(sys.argv[1]))
