"""Mistral: Llama with one sliding window for every layer."""

from onnx_ir import Value

from llmc.graphs.config import Config
from llmc.graphs.family import DECODER_FORMS, Family
from llmc.graphs.layers import windows
from llmc.graphs.models import llama
from llmc.graphs.module import Module


def mistral(model: Module, config: Config) -> Value:
    config.unsupported("layer_types")  # that is Ministral, which transformers' Mistral would run wrongly
    slides = config.get("sliding_window") is not None
    interleaved = config.flag("rope_interleaved")  # set for checkpoints in Mistral's own format
    return llama.decoder(model, config, interleaved=interleaved, layer_windows=windows(config, lambda layer: slides))


DEFAULTS = {
    **llama.DEFAULTS,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
    "default_context": 131072,
}
MISTRAL = Family("Mistral", ("mistral",), mistral, DEFAULTS, DECODER_FORMS)
