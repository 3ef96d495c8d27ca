"""`llmc inspect`."""

import json
from typing import Any

import click

from llmc.cli.options import json_option, shape_options
from llmc.cli.tables import print_facts
from llmc.core.options import BuildOptions

_LABELS = {
    "kv_dtype": "cache dtype",
    "weight_bytes": "weights",
    "cache_bytes_per_token": "cache per token",
    "memory_bytes": "memory needed (weights and one full sequence)",
    "disk_bytes": "on disk",
}


@click.command()
@click.argument("model", metavar="DIR|MODEL")
@shape_options
@json_option
def inspect(model: str, as_json: bool, **options: Any) -> None:
    """Describe an engine, or the one that a checkpoint, config.json or hub id would give.

    A model is traced from its config alone, for the cuda target unless --target names another.

    \b
    Example:
      llmc inspect HuggingFaceTB/SmolLM2-135M-Instruct --quantize int8
    """
    from llmc.convert.describe import describe

    facts = describe(model, BuildOptions(**options))
    if as_json:
        print(json.dumps(facts))
    else:
        print_facts(facts, _LABELS)
