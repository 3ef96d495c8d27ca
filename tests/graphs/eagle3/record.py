"""Records expected.safetensors with the `speculators` package, 0.9.0. It does not run llmc.

    pip install --no-deps speculators==0.9.0
    pip install loguru pydantic-settings hs-connectors openai datasets
    TORCHDYNAMO_DISABLE=1 python -m tests.graphs.eagle3.record

For each head it keeps the logits at every token of the prompt, and then of each further draft step after it.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file
from speculators.convert.eagle.eagle3_converter import Eagle3Converter
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig

from tests.graphs.eagle3 import heads


def write_target(folder):
    sizes = {"hidden_size": heads.HIDDEN, "vocab_size": heads.VOCABULARY, "max_position_embeddings": 256}
    config = transformers.LlamaConfig(
        **sizes, intermediate_size=8, num_hidden_layers=8, num_attention_heads=4
    )
    target = transformers.LlamaForCausalLM(config)
    target.model.embed_tokens.weight.data = torch.from_numpy(heads.TABLE)
    target.save_pretrained(folder)
    return str(folder)


def load(values, folder, target):
    """The package's own converter reads the original layout."""
    folder.mkdir()
    save_file(heads.tensors(values), folder / "model.safetensors", {"format": "pt"})
    if "transformer_layer_config" in values:
        proposals = {"proposal_methods": [{"proposal_type": "greedy"}], "default_proposal_method": "greedy"}
        verifier = {"name_or_path": target, "architectures": ["LlamaForCausalLM"]}
        values = {
            **values,
            "speculators_config": {"algorithm": "eagle3", "verifier": verifier, **proposals},
        }
    (folder / "config.json").write_text(json.dumps(values))
    if "transformer_layer_config" not in values:
        Eagle3Converter().convert(folder, folder := folder / "converted", target, validate=False)
    config = Eagle3SpeculatorConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model = Eagle3DraftModel.from_pretrained(folder, config=config).float().eval()
    # Under transformers 5.27 the package does not reliably give a head without a table its target's.
    model.embed_tokens.weight.data = torch.from_numpy(heads.TABLE)
    return model


@torch.no_grad()
def logits(model):
    """Step `s` of the package's forward pass gives position `t` the token `t + s` and step `s - 1`'s state."""
    steps = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: steps.append(output[0].numpy()))
    tokens = torch.from_numpy(heads.TOKENS)[None]
    model(torch.from_numpy(heads.TAPS)[None], tokens, torch.zeros_like(tokens), ttt_steps=1 + heads.STEPS)
    return np.vstack([steps[0][: heads.PROMPT], *(step[heads.PROMPT - 1] for step in steps[1:])])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        target = write_target(Path(scratch, "target"))
        expected = {
            name: logits(load(values, Path(scratch, name), target)) for name, values in heads.HEADS.items()
        }
    save_file(expected, Path(__file__).with_name("expected.safetensors"))
