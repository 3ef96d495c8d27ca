"""`llmc golden record`."""

import json
import shutil
import sys

import numpy as np
import pytest

from llmc.golden.golden_file import read_golden
from llmc.golden.sketch import sketch
from tests.golden.support import PROJECT, assert_passes, verdict
from tests.support.checkpoints import CONFIGS, random_tensors, write_checkpoint
from tests.support.commands import llmc
from tests.support.oracles import oracle

# Llama, with its second layer's MLP halved. The factor lies two imports deep.
OWN_CODE = {
    "modeling_own.py": (
        "import transformers\nfrom .hooks import halve\n"
        "class LlamaForCausalLM(transformers.LlamaForCausalLM):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.model.layers[1].mlp.register_forward_hook(halve)\n"
    ),
    "hooks.py": "from .factor import HALF\ndef halve(module, inputs, output):\n    return output * HALF\n",
    "factor.py": "HALF = 0.5\n",
}


def write_prompts(path, *prompts):
    path.write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts))
    return path


def with_own_code(folder, name, files=OWN_CODE):
    auto_map = {"AutoModelForCausalLM": f"modeling_own.{CONFIGS[name]['architectures'][0]}"}
    write_checkpoint(folder, {**CONFIGS[name], "auto_map": auto_map})
    for file, text in files.items():
        (folder / file).write_text(text)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "llama-gptq",
        "llama-awq",
        "llama-fp8",
        "llama-lora",
        "llama-eos-classifier",
        "t5gemma-encoder",
    ],
)
def test_the_recorder_agrees_with_the_oracles(tmp_path, recorded, name):
    folder, expected = oracle(name)
    prompts = write_prompts(
        tmp_path / "prompts.jsonl", *(expected[f"input_ids.{i}"].tolist() for i in range(3))
    )
    flags = ["--lora", folder / "adapter"] if name == "llama-lora" else []
    for i, case in enumerate(
        read_golden(recorded(folder, "--input", prompts, "--max-tokens", 3, *flags)).cases
    ):
        if f"logits.{i}" in expected:
            assert case.continuation == expected[f"greedy.{i}"][:3].tolist()
            np.testing.assert_allclose(case.logits[0], sketch(expected[f"logits.{i}"][-1]), atol=2e-4)
        elif f"scores.{i}" in expected:
            np.testing.assert_allclose(case.scores, expected[f"scores.{i}"], atol=2e-4)
        else:
            np.testing.assert_allclose(
                case.hidden, sketch(expected[f"hidden.{i}"][case.positions]), atol=2e-4
            )


@pytest.mark.parametrize(
    ("name", "kind"),
    [("llama-classifier", "composed"), ("llama-scores", "transformers"), ("t5gemma", "transformers")],
)
def test_default_prompts_need_no_tokenizer(tiny, built, recorded, name, kind):
    assert assert_passes(built(tiny(name)), recorded(tiny(name)))["reference"]["kind"] == kind


def test_default_prompts_cross_blocks_and_the_window(tmp_path, recorded):
    golden = read_golden(
        recorded(write_checkpoint(tmp_path, {**CONFIGS["mistral"], "sliding_window": 200}))
    )
    for edge in (16, 64):
        assert any(len(case.prompt) <= edge <= case.positions[-1] for case in golden.cases)
    assert {199, 200, 201} <= set(golden.cases[-1].positions)
    assert {"llmc", "python", "torch", "transformers"} == set(golden.versions)


def test_text_chats_and_token_ids_are_recorded_as_the_engine_reads_them(tmp_path, talking, built, recorded):
    from llmc import load

    folder, prompts = talking("llama"), ["Un café, please", [{"role": "user", "content": "Hi"}], [5, 6, 7]]
    path = recorded(
        folder, "--input", write_prompts(tmp_path / "prompts.jsonl", *prompts), "--max-tokens", 3
    )
    with load(built(folder)) as engine:
        served = [
            completion.token_ids for completion in engine.generate(prompts, max_tokens=3, ignore_eos=True)
        ]
    golden = read_golden(path)
    assert [case.continuation for case in golden.cases] == served
    assert [sample.ids for sample in golden.settings.samples[-2:]] == [
        case.prompt for case in golden.cases[:2]
    ]
    baseline = read_golden(
        recorded(built(folder), "--input", tmp_path / "prompts.jsonl", "--max-tokens", 3)
    )
    assert baseline.settings.samples == golden.settings.samples


@pytest.mark.parametrize("name", ["decilm", "internlm2-reward", "t5gemma"])
def test_an_engine_makes_a_baseline_that_says_so(tmp_path, tiny, built, recorded, name):
    independent = read_golden(PROJECT / f"{name}.golden").cases
    prompts = write_prompts(tmp_path / "prompts.jsonl", *(case.prompt for case in independent))
    path = recorded(built(tiny(name)), "--input", prompts, "--max-tokens", 2)
    for ours, theirs in zip(read_golden(path).cases, independent, strict=True):
        for field, value in vars(theirs).items():
            np.testing.assert_allclose(getattr(ours, field), value, atol=2e-4, err_msg=field)
    assert "a baseline" in llmc("golden", "check", built(tiny(name)), path).out


def test_own_code_runs_only_when_trusted_and_in_a_python_without_llmc(tmp_path, built, recorded):
    folder, python = with_own_code(tmp_path / "own", "llama"), tmp_path / "python"
    run = "import sys, runpy; sys.modules['llmc'] = None; del sys.argv[0]; runpy.run_path(sys.argv[0], {}, '__main__')"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{run}" "$@"\n')
    python.chmod(0o755)
    assert_passes(built(folder), recorded(folder))
    result = verdict(built(folder), recorded(folder, "--trust-remote-code", "--reference-python", python))
    assert (result["first_bad_layer"], result["reference"]["kind"]) == (1, "remote-code")
    assert not (folder / "__pycache__").exists()


def assert_refused(tmp_path, model, *flags, cause):
    out = shutil.copy(PROJECT / "llama.golden", tmp_path / "kept.golden")
    done = llmc("golden", "record", model, "-o", out, *flags)
    assert done.status == 2 and cause in done.err, done.err
    assert out.read_bytes() == (PROJECT / "llama.golden").read_bytes() and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({}, ["--trust-remote-code"], "has no modeling_own.py"),
        ({"modeling_own.py": "raise SystemExit"}, [], "--trust-remote-code"),
        (
            {"modeling_own.py": "from transformers import Gone"},
            ["--trust-remote-code"],
            "--reference-python",
        ),
    ],
)
def test_a_missing_reference_says_what_is_needed(tmp_path, files, flags, cause):
    assert_refused(tmp_path, with_own_code(tmp_path / "own", "internlm2", files), *flags, cause=cause)


@pytest.mark.parametrize(
    ("name", "prompts", "cause"),
    [
        ("llama", [], "has none"),
        ("llama", [{"prompt": [5], "params": {"top_k": 1}}], "but not top_k"),
        ("llama", [[5]] * 65, "1 to 64 prompts"),
        ("llama", [[5], [128]], "Line 2 of"),
        ("llama", [[5], {"label": 1}], "Line 2 of"),
        ("llama", [[5] * 256], "too long"),
        ("llama", ["text"], "no tokenizer"),
        ("llama-classifier", [[5, 6]], "no EOS token"),
    ],
)
def test_bad_prompts_are_refused(tmp_path, tiny, name, prompts, cause):
    assert_refused(
        tmp_path, tiny(name), "--input", write_prompts(tmp_path / "prompts.jsonl", *prompts), cause=cause
    )


def test_bad_options_are_refused(tmp_path, tiny, built):
    llama = tiny("llama")
    assert_refused(tmp_path, llama, "--reference-python", tmp_path / "absent", cause="Cannot run")
    assert_refused(tmp_path, llama, "--reference-python", shutil.which("false"), cause="did not finish")
    assert_refused(tmp_path, llama, "--max-tokens", 1, cause="max_tokens")
    assert_refused(tmp_path, built(llama), "--dtype", "float16", cause="Leave out --dtype")
    assert_refused(tmp_path, tiny("decilm"), cause="as a baseline")


def test_a_reference_that_overflows_makes_no_golden(tmp_path):
    tensors = random_tensors(CONFIGS["llama"])
    tensors["model.layers.0.mlp.up_proj.weight"] *= 5e4
    folder = write_checkpoint(tmp_path / "loud", CONFIGS["llama"], tensors)
    assert_refused(tmp_path, folder, "--dtype", "float16", "--max-tokens", 2, cause="float16 overflowed")


def test_only_a_golden_is_replaced(tmp_path, tiny):
    (notes := tmp_path / "notes.txt").write_text("mine")
    done = llmc("golden", "record", tiny("llama"), "-o", notes)
    assert (done.status, notes.read_text()) == (2, "mine") and "never replaced" in done.err
