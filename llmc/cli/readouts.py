"""`llmc embed` and `llmc classify`."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llmc.cli.options import PATH, engine_argument, input_options, json_option, load_options, opened
from llmc.cli.output import one_line
from llmc.cli.requests import Requests, print_record
from llmc.format.options import LoadOptions
from llmc.format.prompt_files import Line

if TYPE_CHECKING:
    from llmc.runtime.runtime import Runtime


def _read(
    runtime: "Runtime", requests: Requests, head: str, truncate: bool, adapter: Path | None
) -> Iterator[tuple[Line, Any]]:
    name = str(adapter) if adapter else None
    results = requests.run(runtime, lambda given, deliver: [runtime.readout(head, given, deliver, truncate, name)])
    return ((line, arrays[0] if arrays else None) for line, arrays in results)


@click.command()
@engine_argument
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@input_options
@click.option("--per-token", is_flag=True, help="The state of every token, not pooled and not normalised.")
@click.option("-o", "--out", type=PATH, metavar="FILE", help="Write a .npy, .npz or .jsonl file.")
@json_option
@load_options
def embed(
    folder: Path,
    texts: tuple[str, ...],
    input_path: str | None,
    input_format: str,
    truncate: bool,
    adapter: Path | None,
    per_token: bool,
    out: Path | None,
    as_json: bool,
    load: LoadOptions,
) -> None:
    """Print an L2-normalised embedding of each TEXT, or of each prompt of --input.

    \b
    Example:
      llmc embed engine "a first text" "a second text" -o vectors.npy
    """
    from llmc.cli.vectors import vector_file

    head, key = ("hidden", "hidden") if per_token else ("embed", "embedding")
    requests = Requests(texts, input_path, input_format, as_json)
    if out and input_path not in (None, "-") and out.exists() and out.samefile(input_path):
        raise click.UsageError(f"{out} is the input too. Write to another file.")
    with vector_file(out, key) if out else nullcontext() as file, opened(folder, load, head, adapter) as runtime:
        for line, array in _read(runtime, requests, head, truncate, adapter):
            if file:
                file.add(line, array, runtime.manifest.hidden_size)
            if array is not None and as_json:
                print_record(line, {key: array.tolist()})
            elif array is not None and not file:
                rows = (" ".join(map(str, row)) for row in array.reshape(-1, array.shape[-1]))
                print("\n".join(rows), end="\n\n" if per_token else "\n", flush=True)
        if requests.failed == requests.total:
            requests.finish()  # before an empty result takes the place of an earlier file
    requests.finish()


@click.command()
@engine_argument
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@input_options
@json_option
@load_options
def classify(
    folder: Path,
    texts: tuple[str, ...],
    input_path: str | None,
    input_format: str,
    truncate: bool,
    adapter: Path | None,
    as_json: bool,
    load: LoadOptions,
) -> None:
    """Print the best label of each TEXT, then every label's probability and raw score.

    \b
    Example:
      llmc classify classifier "The parcel never came." --json
    """
    requests = Requests(texts, input_path, input_format, as_json)
    with opened(folder, load, "classify", adapter) as runtime:
        classifier = runtime.manifest.classifier
        assert classifier
        for line, scores in _read(runtime, requests, "classify", truncate, adapter):
            if scores is None:
                continue
            labels, probabilities = classifier.labels, classifier.probabilities(scores.tolist())
            best = labels[scores.argmax()]
            if as_json:
                record = {"label": best, "labels": labels, "scores": scores.tolist(), "probabilities": probabilities}
                print_record(line, record)
            else:
                columns = (
                    f"{label}: {p:.4f} (score {score:.4f})"
                    for label, p, score in zip(labels, probabilities, scores, strict=True)
                )
                print("\t".join(map(one_line, (best, *columns))), flush=True)
    requests.finish()
