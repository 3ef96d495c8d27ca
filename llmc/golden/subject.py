"""A checkpoint about to be recorded: what an engine of it would be, and which code is its reference."""

from typing import Any

from llmc.backends.executor import out_of_memory
from llmc.base.errors import LlmcError
from llmc.base.files import inside
from llmc.base.memory import free_host_bytes
from llmc.convert.locate import locate
from llmc.convert.model_files import ModelFiles
from llmc.convert.plan import plan
from llmc.convert.quantized import open_checkpoint
from llmc.convert.quantized.scheme import read_scheme
from llmc.format.options import BuildOptions
from llmc.golden.reference import OLD_CODE, ReferenceOptions
from llmc.graphs.models import find_architecture
from llmc.weights.recipes import DTYPES

_NOT_IN_TRANSFORMERS = ("DeciLM", "InternLM2")
_SCHEME_KEYS = ("quantization_config", "compression_config")  # the recorder hands transformers plain weights
_BASELINE = "record a trusted engine as a baseline: `llmc golden record DIR -o GOLDEN`"


class Subject:
    def __init__(self, model: str, options: ReferenceOptions, max_seq_len: int | None = None) -> None:
        self.model, self.options = model, options
        self.files = files = ModelFiles.open(model, options.revision, options.lora)
        folder, config = files.folder, files.config
        self._architecture = find_architecture(config)
        self.kind, self._class = self._choose_class()
        # Of the plan only the heads, sizes and windows are used. This target has every weight format.
        length = max_seq_len and min(max_seq_len, self._architecture.config.context)
        build = BuildOptions("cuda", "float32", length, pooling="last")
        planned = plan(model, folder, config, open_checkpoint(folder, config, files.tensors), build, self.files.adapter)
        self.manifest, self.graphs = planned.manifest, planned.graphs
        needed = self.manifest.parameters * DTYPES[options.dtype].itemsize
        if options.device in (None, "cpu") and needed > (free := free_host_bytes()):
            advice = "Run `llmc golden record` with --dtype bfloat16 or --device auto, then `llmc golden check`"
            raise out_of_memory(f"The reference in {options.dtype}", needed, free, advice)

    def request(self) -> dict[str, Any]:
        """What `recorder.py` needs to load the model."""
        architecture, classifier, adapter = self._architecture, self.manifest.classifier, self.files.adapter
        scheme = read_scheme(self.files.folder, self.files.base_config)
        config = {key: value for key, value in self.files.base_config.values.items() if key not in _SCHEME_KEYS}
        if classifier and architecture.head == "score":  # an adapter may bring this head
            labels = dict(enumerate(classifier.labels))
            config |= {"num_labels": len(labels), "id2label": labels, "label2id": None}
        return {
            "folder": str(self.files.folder),
            "kind": self.kind,
            "class": self._class,
            "config": config,
            "head": architecture.head,
            "causal": self.manifest.causal,
            "vocab_size": self.manifest.vocab_size,
            "markers": classifier and classifier.markers,
            "quantization": scheme and {"group_size": scheme.group_size, "zero_offset": scheme.zero_offset},
            "adapter": adapter and str(adapter.folder),
            "replaced": list(adapter.saved) if adapter else [],
            "dtype": self.options.dtype,
            "device": self.options.device,
        }

    def _choose_class(self) -> tuple[str, str]:
        """The kind of reference, and its class: a name in transformers, or `module.Class` in the checkpoint."""
        name, family, folder = self._architecture.name, self._architecture.family.name, self.files.folder
        if self.files.base_config.where.endswith("params.json"):
            raise LlmcError(
                f"{folder} is in Mistral's own format, which transformers cannot load. "
                f"Record the same model's Hugging Face checkpoint, or {_BASELINE}."
            )
        entries = [
            entry for entry in self.files.base_config.section("auto_map").values.values() if isinstance(entry, str)
        ]
        entries.sort(key=lambda entry: not entry.endswith(f".{name}"))
        module = next((entry.rpartition("--")[2].rpartition(".")[0] for entry in entries if "Config" not in entry), "")
        if family not in _NOT_IN_TRANSFORMERS and not (self.options.trust_remote_code and module):
            return (
                ("composed", f"{family}Model")
                if self._architecture.head == "eos_classifier"
                else ("transformers", name)
            )
        if module:
            locate(self.model, self.options.revision, lambda files: ["*.py"])
        if not module or not inside(folder, f"{module}.py", self.files.base_config.where).is_file():
            raise LlmcError(
                f"The reference for {name} is the checkpoint's own code, and {folder} has no "
                f"{f'{module}.py' if module else '`auto_map` in its config'}. Copy the model's .py files from the hub "
                f"into it and pass --trust-remote-code to `llmc golden record`, or {_BASELINE}."
            )
        if not self.options.trust_remote_code:
            raise LlmcError(
                f"The reference for {name} is the checkpoint's own code, {folder / module}.py. Read it, then run "
                f"`llmc golden record MODEL -o GOLDEN --trust-remote-code` and `llmc golden check`. {OLD_CODE}"
            )
        return "remote-code", f"{module}.{name}"
