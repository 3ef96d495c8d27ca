"""Checkpoints as sentence-transformers itself saves them."""

import json

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.tokenizers import write_json

TEXTS = ["The Quick brown FOX", "hello world, over the lazy dogs and the café"]


def write_embedder(
    folder, checkpoint, pooling="mean", after=(), include_prompt=True, transformer=None, **settings
):
    """`after` are the modules that follow the pooling, and `transformer` the options of the first module."""
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    options = {
        "modality_config": {"text": text},
        "module_output_name": "token_embeddings",
        **(transformer or {}),
    }
    first = modules.Transformer(str(checkpoint), processor_kwargs={"pad_token": "<unk>"}, **options)
    chain = [first, modules.Pooling(64, pooling, include_prompt), *after]
    SentenceTransformer(modules=chain, device="cpu", **settings).save(str(folder), create_model_card=False)
    return folder


def vectors(folder, texts=TEXTS, normalize=True, **options):
    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32})
    return model.encode(texts, batch_size=1, normalize_embeddings=normalize, **options)


def amend(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)
