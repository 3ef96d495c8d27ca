"""The families that llmc knows, one file each."""

from dataclasses import dataclass

from llmc.graphs.config import Config
from llmc.graphs.family import Family
from llmc.graphs.models import decilm, gemma2, internlm2, llama, mistral, persimmon, qwen, t5gemma

FAMILIES = [
    llama.LLAMA,
    decilm.DECILM,
    t5gemma.T5GEMMA,
    persimmon.PERSIMMON,
    internlm2.INTERNLM2,
    mistral.MISTRAL,
    qwen.QWEN2,
    qwen.QWEN3,
    gemma2.GEMMA2,
]


@dataclass(frozen=True)
class Architecture:
    name: str
    family: Family
    head: str
    config: Config  # the body's, with the family's defaults filled in


def find_architecture(config: Config) -> Architecture:
    """The one that `architectures` names, or where a config has none, the first form of its `model_type`."""
    known = {family.name + form: (family, head) for family in FAMILIES for form, head in family.forms.items()}
    names = config.get("architectures") or [
        name for name, (family, _) in known.items() if config.get("model_type") in family.model_types
    ]
    for name in names if isinstance(names, list) else [names]:
        for known_name, (family, head) in known.items():
            if isinstance(name, str) and name.lower() == known_name.lower():
                if family.section and config.get(family.section) is not None:
                    config = config.section(family.section)
                return Architecture(known_name, family, head, config.with_defaults(family.defaults))
    config.refuse("architectures" if config.get("architectures") else "model_type", "one of " + ", ".join(known))
