"""The build: plan the engine, then stream it into a folder that appears whole."""

import platform
import shutil
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from llmc.backends import compile_graphs
from llmc.backends.tensorrt import choose_library
from llmc.convert.adapted import apply_replacements, note_tables
from llmc.convert.checkpoint import fingerprints
from llmc.convert.checkpoint_files import locate_checkpoint, open_weights, read_config
from llmc.convert.locate import locate
from llmc.convert.plan import plan
from llmc.convert.quantized import open_checkpoint
from llmc.convert.tokenizer import TOKENIZER_PATTERNS, export_tokenizer
from llmc.core.adapter import CONFIG_FILE, WEIGHT_FILES, Adapter, read_adapter
from llmc.core.errors import LlmcError, warn
from llmc.core.graph_files import save_graph, weight_bytes
from llmc.core.manifest import is_engine, write_manifest
from llmc.core.memory import format_bytes
from llmc.core.options import BuildOptions
from llmc.core.staging import staged_folder
from llmc.core.version import VERSION
from llmc.graphs.models import find_architecture


def build_engine(
    model: str, out: Path, options: BuildOptions, force: bool = False, verify: Callable[[Path], None] | None = None
) -> None:
    """`verify` sees the finished engine before it takes the place of `out`, and raises to stop that."""

    def check_replaceable(existing: Path) -> None:
        if not is_engine(existing):
            raise LlmcError(f"{existing} exists and is not an llmc engine, so it is never replaced. Choose another -o.")
        if not force:
            raise LlmcError(f"{existing} already holds an engine. Pass --force to replace it.")
        if Path(model).exists() and Path(model).resolve().is_relative_to(existing):
            raise LlmcError(f"Replacing {existing} would delete the checkpoint inside it. Choose another -o.")

    with staged_folder(out, check_replaceable) as staging:
        _write_engine(model, staging, options)
        if verify:
            verify(staging)


def _write_engine(model: str, out: Path, options: BuildOptions) -> None:
    folder = locate_checkpoint(model, options.revision)
    if not folder.is_dir() or is_engine(folder):
        raise LlmcError(f"{folder} is {'an engine' if folder.is_dir() else 'a file'}. Give a checkpoint's folder.")
    config, tensors = read_config(folder), open_weights(folder)
    adapter, base_vocabulary = None, find_architecture(config).config.vocabulary
    if options.lora:
        adapter = read_adapter(
            locate(options.lora, None, lambda files: [CONFIG_FILE, *WEIGHT_FILES, *TOKENIZER_PATTERNS])
        )
        config, tensors = apply_replacements(adapter, config, tensors)
    checkpoint = open_checkpoint(folder, config, tensors)
    source = str(folder.resolve()) if Path(model).expanduser().exists() else model
    planned = plan(source, folder, config, checkpoint, options, adapter, checkpoint.cache_scales())
    if planned.manifest.target == "tensorrt":
        choose_library(options.gpu_arch)  # refuses now, and not once the weights are written
    checkpoint.check_all_claimed(planned.unused)
    if options.adapter_slots:
        note_tables(planned.graphs, config, tensors)

    needed, free = sum(map(weight_bytes, planned.graphs)), shutil.disk_usage(out).free
    if needed > free:
        raise LlmcError(
            f"The engine needs {format_bytes(needed)} of disk space, and {out.parent} has {format_bytes(free)} free. "
            "Free some, write elsewhere, or use --quantize."
        )
    grown = planned.manifest.vocab_size > base_vocabulary
    no_text = _export_tokenizer(folder, adapter, grown, out)
    manifest = replace(
        planned.manifest,
        no_text=no_text or None,
        source_tensors=fingerprints({name: tensors[name] for name in sorted(checkpoint.claimed)}),
        built_with={"llmc": VERSION, "python": platform.python_version()}
        | {package: metadata.version(package) for package in ("onnx", "onnx-ir", "numpy")},
    )
    for rank, graph in enumerate(planned.graphs):
        save_graph(graph, manifest.rank_folder(out, rank))
    write_manifest(out, replace(manifest, backend=compile_graphs(out, manifest)))


def _export_tokenizer(checkpoint: Path, adapter: Adapter | None, grown: bool, out: Path) -> str | None:
    """An adapter's own tokenizer knows its added tokens and its chat template, so it comes first."""
    if adapter is None:
        return export_tokenizer(checkpoint, out)
    failure = export_tokenizer(adapter.folder, out)
    if failure is None:
        return None
    no_text = export_tokenizer(checkpoint, out)
    if not no_text and (grown or any(any(adapter.folder.glob(pattern)) for pattern in TOKENIZER_PATTERNS)):
        warn(
            f"{adapter.folder} has no usable tokenizer, so the engine has the base model's, without any tokens or "
            f"chat template that the adapter adds. {failure}"
        )
    return no_text
