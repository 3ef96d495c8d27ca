"""Records the project's own goldens again: `python -m golden.record [NAME...]`.

DeciLM and InternLM2 are recorded by their upstream code, which is not part of llmc. Give a folder that holds the
model's `modeling_*.py` and what that imports, and a Python that has transformers 4.
"""

import shutil
import tempfile
from pathlib import Path

import click

from llmc.golden.record import record_file
from llmc.golden.reference import ReferenceOptions
from tests.support.checkpoints import CONFIGS, SMOLLM2, random_prompts, write_checkpoint

FOLDER = Path(__file__).parent
TEXTS = [
    "The harbour froze in January, and the ferries stayed in port until",
    "def mean(values):\n    return sum(values) /",
    [{"role": "user", "content": "Why does bread rise?"}],
    "Il pleuvait depuis trois jours quand le facteur arriva enfin au village, les poches pleines de lettres.",
]


def named(prompts: list) -> dict:
    return {f"Prompt {index}": prompt for index, prompt in enumerate(prompts)}


def record_tiny(name: str, code: Path | None, python: str | None) -> None:
    """Two short prompts, for the interpreter's sake. The longer crosses the windows, and decodes into a new block."""
    values, prompts = CONFIGS[name], random_prompts(3, 16)
    if marker := values.get("reward_token_id", "classification_out_size" in values and values["eos_token_id"]):
        prompts = [[*prompt[:-1], marker] for prompt in prompts]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / name
        if code:
            (module,) = code.glob("modeling_*.py")
            shutil.copytree(code, folder)
            values = values | {"auto_map": {"AutoModel": f"{module.stem}.{values['architectures'][0]}"}}
        options = ReferenceOptions(trust_remote_code=bool(code), reference_python=python)
        record_file(str(write_checkpoint(folder, values)), FOLDER / f"{name}.golden", options, named(prompts), 2)


@click.command(help=__doc__)
@click.argument("names", nargs=-1)
@click.option("--code", type=click.Path(exists=True, path_type=Path), help="The upstream code of the named models.")
@click.option("--reference-python")
def main(names: tuple[str, ...], code: Path | None, reference_python: str | None) -> None:
    for name in names or ["smollm2", *(name for name in CONFIGS if not name.startswith(("decilm", "internlm2")))]:
        if name == "smollm2":
            record_file(SMOLLM2, FOLDER / "smollm2.golden", ReferenceOptions(), named(TEXTS), 4)
            record_file(SMOLLM2, FOLDER / "smollm2-short.golden", ReferenceOptions(), named([TEXTS[0][:23]]), 2)
        else:
            record_tiny(name, code, reference_python)


if __name__ == "__main__":
    main()
