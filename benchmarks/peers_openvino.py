"""OpenVINO GenAI, batching continuously over llama.cpp's files."""

import os
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import Requests, Serve


def openvino_serve(gguf: Path, threads: int) -> Serve:
    os.environ["CI"] = "true"  # which turns its telemetry off
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 1, 512, False
    # Left alone it computes in bfloat16 where it can, which neither llmc nor llama.cpp does.
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    pipeline = genai.ContinuousBatchingPipeline(str(gguf), scheduler, "CPU", settings)

    def serve(requests: Requests) -> float:
        start, first_token = time.perf_counter(), 0.0
        handles = []
        for number, (prompt, count) in enumerate(requests):
            config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, do_sample=False)
            tokens = openvino.Tensor(np.array([prompt], np.int64))
            handles.append(pipeline.add_request(number, tokens, config))
        while pipeline.has_non_finished_requests():
            pipeline.step()
            if not first_token and handles[0].can_read():
                first_token = time.perf_counter() - start
        made = [len(handle.read_all()[0].generated_ids) for handle in handles]
        if made != [count for _, count in requests]:
            raise RuntimeError("OpenVINO stopped early")
        return first_token

    return serve
