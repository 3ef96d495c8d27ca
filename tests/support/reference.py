"""transformers as the reference for the tiny checkpoints."""

import json

import numpy as np
import torch
import transformers


def reference_model(folder):
    """In float32 with eager attention. Every tensor of the checkpoint must be used, and none missing."""
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, info = getattr(transformers, name).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"] and not info["unexpected_keys"], info
    return model.eval()


@torch.no_grad()
def forward(model, prompt):
    """The outputs for one prompt of token ids or embeddings."""
    if isinstance(prompt, np.ndarray):
        return model(inputs_embeds=torch.from_numpy(prompt)[None], output_hidden_states=True)
    return model(input_ids=torch.tensor([prompt]), output_hidden_states=True)


def logits(model, prompt):
    return forward(model, prompt).logits[0].numpy()


def greedy(model, prompt, count):
    """Without a cache, and past any EOS."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
