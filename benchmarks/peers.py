"""Other ways to run a checkpoint. Each function returns a `Generate`."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.timing import Generate


def _model(checkpoint: Path, device: str) -> Any:
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype).to(device).eval()


def transformers_generate(checkpoint: Path, device: str, compiled: bool = False) -> Generate:
    """With a static cache on a GPU, transformers applies torch.compile to its decode step."""
    model = _model(checkpoint, device)
    options = {"cache_implementation": "static"} if compiled else {}

    def generate(prompts: list[list[int]], tokens: int) -> object:
        ids = torch.tensor(prompts, device=device)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths, **options).tolist()

    return generate


def transformers_continuous(checkpoint: Path, device: str) -> Generate:
    model = _model(checkpoint, device)

    def generate(prompts: list[list[int]], tokens: int) -> object:
        config = transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
        outputs = model.generate_batch(prompts, config, persistent_manager=True)
        if sum(len(output.generated_tokens) for output in outputs.values()) != len(prompts) * tokens:
            raise RuntimeError("continuous batching returned too few tokens")
        return outputs

    return generate


def vllm_generate(checkpoint: Path, fp8: bool = False) -> Generate:
    import vllm

    options = {"quantization": "fp8", "kv_cache_dtype": "fp8"} if fp8 else {}
    engine = vllm.LLM(str(checkpoint), skip_tokenizer_init=True, enable_prefix_caching=False, **options)

    def generate(prompts: list[list[int]], tokens: int) -> object:
        params = vllm.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
        return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)

    return generate


def genai_generate(checkpoint: Path, precision: str, folder: Path, threads: int) -> Generate:
    """onnxruntime-genai on CPU. It has no continuous batching there, so a batch is padded to its longest prompt."""
    import onnxruntime_genai as genai

    convert = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", checkpoint, "-o", folder, "-e", "cpu"]
    convert += ["-p", precision, "-c", folder / "cache", "--extra_options", "hf_token=false"]
    subprocess.run(list(map(str, convert)), check=True, capture_output=True)
    config = genai.Config(str(folder))  # by default it takes half of the cores
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model, padding = genai.Model(config), transformers.AutoConfig.from_pretrained(checkpoint).pad_token_id

    def generate(prompts: list[list[int]], tokens: int) -> object:
        longest = max(map(len, prompts))
        params = genai.GeneratorParams(model)
        length = longest + tokens
        params.set_search_options(batch_size=len(prompts), min_length=length, max_length=length, do_sample=False)
        generator = genai.Generator(model, params)
        generator.append_tokens(np.array([p + [padding] * (longest - len(p)) for p in prompts], np.int32))
        while not generator.is_done():
            generator.generate_next_token()
        if len(generator.get_sequence(0)) != length:
            raise RuntimeError("onnxruntime-genai stopped early")
        return generator.get_sequence(0)

    return generate
