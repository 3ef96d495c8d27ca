"""Other ways to run a checkpoint. Each function returns a `Generate` or a `Serve`."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.timing import Generate, Requests, Serve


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
        mask = torch.ones_like(ids)
        return model.generate(ids, attention_mask=mask, do_sample=False, **lengths, **options).tolist()

    return generate


def transformers_continuous(checkpoint: Path, device: str) -> Generate:
    model = _model(checkpoint, device)

    def generate(prompts: list[list[int]], tokens: int) -> object:
        endless = {"eos_token_id": -1, "pad_token_id": 0}
        config = transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, **endless)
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


def genai_serve(checkpoint: Path, precision: str, folder: Path, threads: int) -> Serve:
    """onnxruntime-genai on CPU, which cannot batch continuously: the requests must be of one size."""
    import onnxruntime_genai as genai

    if not (folder / "genai_config.json").exists():
        convert = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", checkpoint, "-o", folder]
        convert += ["-e", "cpu", "-p", precision, "-c", folder / "cache"]
        convert += ["--extra_options", "hf_token=false"]
        subprocess.run(list(map(str, convert)), check=True, capture_output=True)
    config = genai.Config(str(folder))  # by default it takes half of the cores
    session = {"intra_op_num_threads": threads}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
    model = genai.Model(config)

    def serve(requests: Requests) -> float:
        start, prompts = time.perf_counter(), np.array([prompt for prompt, _ in requests], np.int32)
        length = prompts.shape[1] + requests[0][1]
        params = genai.GeneratorParams(model)
        lengths = {"min_length": length, "max_length": length}
        params.set_search_options(batch_size=len(prompts), do_sample=False, **lengths)
        generator = genai.Generator(model, params)
        generator.append_tokens(prompts)
        generator.generate_next_token()
        first_token = time.perf_counter() - start
        while not generator.is_done():
            generator.generate_next_token()
        if len(generator.get_sequence(0)) != length:
            raise RuntimeError("onnxruntime-genai stopped early")
        return first_token

    return serve
