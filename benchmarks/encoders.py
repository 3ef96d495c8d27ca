"""MiniLM on llmc's cpu target against sentence-transformers and ONNX Runtime, from text to vectors.

python -m benchmarks.encoders [--texts 1000] [--runs 2]

Every system computes in float32 on the same threads, and must give the same vectors before it is timed. The peers
sort their texts by length. ONNX Runtime runs the published export, fused by its own transformer optimiser.
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from sentence_transformers import SentenceTransformer

import llmc
from benchmarks.report import Report
from benchmarks.timing import interleaved
from llmc.backends.cpu.compiler import chosen_set
from llmc.base.cores import usable_cores

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH = 32  # sentence-transformers' default

Embed = Callable[[list[str]], np.ndarray]


def mixed_texts(model: SentenceTransformer, count: int) -> list[str]:
    """Mostly sentences and some passages: 24 words at the median, and up to 250."""
    rng = np.random.default_rng(0)
    words = sorted(word for word in model.tokenizer.get_vocab() if word.isascii() and word.isalpha())
    lengths = rng.lognormal(np.log(24), 0.9, count).clip(2, 250).astype(int)
    return [" ".join(words[index] for index in rng.integers(len(words), size=length)) for length in lengths]


def onnx_runtime(model: SentenceTransformer, threads: int) -> Embed:
    optimised = optimize_model(hf_hub_download(EXPORT, "onnx/model.onnx"), "bert", opt_level=0)
    if optimised.get_fused_operator_statistics()["Attention"] != 6:
        raise RuntimeError("ONNX Runtime's optimiser did not fuse the attention of all six layers.")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # or it takes the next system's time
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(optimised.model.SerializeToString(), options)

    def embed(texts: list[str]) -> np.ndarray:
        encoded = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]
        order = np.argsort([len(ids) for ids in encoded])
        vectors = np.empty((len(texts), 384), np.float32)
        for rows in np.split(order, range(BATCH, len(order), BATCH)):
            lengths = np.array([len(encoded[row]) for row in rows])
            mask = np.arange(lengths.max()) < lengths[:, None]
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate([encoded[row] for row in rows])
            feeds = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
            typed = {
                given.name: feeds[given.name].astype(given.type[7:-1]) for given in session.get_inputs()
            }
            vectors[rows] = (mask[:, None].astype(np.float32) @ session.run(None, typed)[0])[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("results/encoders"))
    arguments, threads = parser.parse_args(), usable_cores()
    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    texts = mixed_texts(model, arguments.texts)
    with tempfile.TemporaryDirectory() as scratch:
        engine = llmc.load(llmc.build(MODEL, Path(scratch, "engine"), "cpu"), threads=threads)
    systems: dict[str, Embed] = {
        "llmc": engine.embed,
        "sentence-transformers": partial(model.encode, batch_size=BATCH),
        "ONNX Runtime, optimised": onnx_runtime(model, threads),
    }
    with engine:
        expected = model.encode(texts[:64])
        for name, embed in systems.items():  # which warms each up, too
            np.testing.assert_allclose(embed(texts[:64]), expected, rtol=0, atol=2e-4, err_msg=name)
        times = interleaved(
            {name: partial(embed, texts) for name, embed in systems.items()}, arguments.runs, True
        )

    report = Report(f"{threads} CPU threads, {chosen_set()}")
    work = f"MiniLM, {len(texts)} texts of mixed length"
    for name, seconds in times.items():
        report.add(work, name, len(texts) / seconds, "texts/s")
    own = times.pop("llmc")
    report.add(f"{work}, against the faster peer", "llmc", min(times.values()) / own, "times")
    report.write(arguments.out)


if __name__ == "__main__":
    main()
