"""A fuzzer, an evaluation harness and a load generator, each run as its users run it."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.clients

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Paris", "a fish", "Rome"], "answer": 0},
    {"question": "Water freezes when it gets", "choices": ["loud", "very cold", "green"], "answer": 1},
    {"question": "Two and two make", "choices": ["nine", "soup", "four"], "answer": 2},
    {"question": "A café serves", "choices": ["coffee ☕", "engines", "rivers"], "answer": 0},
    {"question": "The opposite of up is", "choices": ["blue", "left", "down"], "answer": 1},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": " {{choices[answer]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
    "read": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{choices[answer]}}.",
        "metric_list": [{"metric": "word_perplexity"}],
    },
}


def test_schemathesis_finds_no_server_error(server, tool):
    served = server.metric("llmc_http_requests_total", route="/v1/chat/completions", status="200")
    options = "--checks=not_a_server_error", "--max-examples=60", "--seed=0", "--phases=coverage,fuzzing"
    hooks = str(Path(__file__).with_name("schema_hooks.py"))
    more = "--suppress-health-check=all", "--request-timeout=120", "--max-redirects=0"
    tool(
        "schemathesis",
        "run",
        f"{server.url}/openapi.json",
        f"--url={server.url}",
        *options,
        *more,
        SCHEMATHESIS_HOOKS=hooks,
    )
    assert (
        server.metric("llmc_http_requests_total", route="/v1/chat/completions", status="200") > served + 10
    )
    assert server.metric("llmc_http_requests_total", status="500") == 0


def test_lm_eval_scores_as_it_does_with_transformers(server, tool, smollm2, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
        "test_split": "test",
    }
    (tmp_path / "tasks").mkdir()
    for name, task in TASKS.items():
        (tmp_path / f"tasks/{name}.yaml").write_text(json.dumps({"task": name, **data, **task}))

    def evaluate(backend, settings):
        tasks = (
            "--include_path=tasks",
            f"--tasks={','.join(TASKS)}",
            "--log_samples",
            f"--output_path={backend}",
        )
        tool(
            "lm_eval",
            "run",
            f"--model={backend}",
            f"--model_args={settings},max_length=256",
            "--device=cpu",
            *tasks,
        )
        scores = json.loads(next(tmp_path.glob(f"{backend}/*/results_*.json")).read_text())["results"]
        samples = {
            name: next(tmp_path.glob(f"{backend}/*/samples_{name}_*.jsonl")).read_text() for name in TASKS
        }
        answers = {
            name: [json.loads(line)["filtered_resps"] for line in samples[name].splitlines()]
            for name in TASKS
        }
        return scores, answers

    remote = f"model=smollm2,base_url={server.url}/v1/completions,tokenizer={smollm2},tokenizer_backend=huggingface"
    scores, answers = evaluate("local-completions", remote)
    expected_scores, expected = evaluate("hf", f"pretrained={smollm2},dtype=float32")

    assert 0 < scores["choose"]["acc,none"] == expected_scores["choose"]["acc,none"] < 1
    perplexity = "word_perplexity,none"
    assert scores["read"][perplexity] == pytest.approx(expected_scores["read"][perplexity], rel=1e-3)
    assert answers["write"] == expected["write"]
    ours, theirs = (
        [float(choice[0]) for row in found["choose"] for choice in row] for found in (answers, expected)
    )
    assert len(ours) == 15 and ours == pytest.approx(theirs, abs=1e-3)


def test_aiperf_completes_every_request(server, tool, smollm2, tmp_path):
    # Offline, it takes a tokenizer only from a hub cache, and one that llmc filled lacks files that it expects.
    cached = tmp_path / "hub/models--local--smollm2"
    for folder in ("refs", "snapshots"):
        (cached / folder).mkdir(parents=True)
    (cached / "refs/main").write_text(smollm2.name)
    (cached / "snapshots" / smollm2.name).symlink_to(smollm2)
    target = (
        "--model=smollm2",
        f"--url={server.url}",
        "--endpoint-type=chat",
        "--streaming",
        "--tokenizer=local/smollm2",
    )
    load = (
        "--concurrency=8",
        "--request-count=16",
        "--synthetic-input-tokens-mean=16",
        "--output-tokens-mean=8",
    )
    exact = "--extra-inputs=ignore_eos:true", "--use-server-token-count", "--num-dataset-entries=16"
    # Without the first two it would look for exporters on other ports.
    quiet = (
        "--no-gpu-telemetry",
        "--no-server-metrics",
        "--ui-type=none",
        "--workers-max=1",
        "--record-processors=1",
    )
    tool(
        "aiperf",
        "profile",
        *target,
        *load,
        *exact,
        *quiet,
        "--artifact-dir=report",
        HF_HUB_CACHE=str(cached.parent),
    )
    report = json.loads((tmp_path / "report/profile_export_aiperf.json").read_text())
    assert (report["request_count"]["avg"], report["output_sequence_length"]["avg"]) == (16, 8)
    assert report["time_to_first_token"]["avg"] > 0 and not report.get("error_summary")
