"""Put a real Triton Server under load, or compare its throughput with the Python API's.

    python -m benchmarks.serving load
    python -m benchmarks.serving throughput ENGINE

Each starts its own server on loopback, prints its figures as JSON, and exits with 1 if a target is missed.
"""

import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import click
import numpy as np
import tritonclient.grpc.aio as grpc
from tritonclient.utils import InferenceServerException

import llmc
from tests.support import commands
from tests.support.server import PATIENCE, arrays, running_server, tensors, write_text_checkpoint

POOL_TOKENS = 1024  # room for about ten of the load's requests, so that 64 clients force preemption
MAX_GROWTH_BYTES = 16 << 20
MALFORMED = [  # each with what its error must name
    ({"input_ids": [5, 1 << 20]}, "vocabulary"),
    ({"input_ids": [5] * 2000}, "too long"),
    ({"input_ids": [5], "sampling_parameters": "{"}, "JSON"),
    ({"input_ids": [5], "sampling_parameters": {"temperature": "NaN"}}, "temperature"),
    ({"input_ids": [5], "sampling_parameters": {"beams": 2}}, "beams"),
    ({"text_input": b"\xff"}, "UTF-8"),
]


@dataclass
class Case:
    head: str
    inputs: dict
    alone: object  # what the Python API answers when it has nothing else to do


def make_cases(engine, count=160):
    """Greedy and seeded, streamed and not, with one or two samples, and some embeddings. Many share a prefix."""
    rng, cases = random.Random(0), []
    prefixes = [[], rng.choices(range(3, 320), k=40), rng.choices(range(3, 320), k=20)]
    for index in range(count):
        prompt = rng.choice(prefixes) + rng.choices(range(3, 320), k=rng.randint(1, 40))
        if index % 8 == 0:
            cases.append(Case("embed", {"input_ids": [prompt]}, engine.embed([prompt])))
        elif index % 16 == 1:
            cases.append(Case("hidden", {"input_ids": [prompt]}, engine.hidden(prompt)[None]))
        else:
            params = {"max_tokens": rng.randint(4, 40), "n": rng.choice([1, 1, 1, 2])}
            if index % 40 == 2:  # together these samples outgrow the pool, though each is admitted
                params = {"max_tokens": 150, "n": 8, "ignore_eos": True}
            params |= rng.choice([{}, {"temperature": 0.8, "seed": index}, {"repetition_penalty": 1.2}])
            inputs = {"input_ids": prompt, "sampling_parameters": params, "stream": rng.random() < 0.5}
            alone = [
                (completion.text, completion.token_ids)
                for completion in engine.generate([prompt], **params)
            ]
            cases.append(Case("generate", inputs | {"return_output_ids": True}, alone))
    return cases


async def generate(client, model, inputs):
    """One request's responses. It is cancelled if the task is."""

    async def requests():
        yield {"model_name": model, "inputs": tensors(**inputs)}

    # Read to the end, errors too: Triton 2.51 can leak a stream that is cancelled just as it closes.
    replies = [reply async for reply in client.stream_infer(requests())]
    if error := replies[-1][1]:
        raise error
    return [arrays(result) for result, _ in replies]


async def is_right(client, model, case):
    if case.head != "generate":
        outputs = arrays(await client.infer(f"{model}_{case.head}", tensors(**case.inputs)))
        actual = outputs["embedding" if case.head == "embed" else "hidden_states"]
        return actual.shape == case.alone.shape and np.allclose(actual, case.alone, rtol=0, atol=2e-4)
    responses = await generate(client, model, case.inputs)
    return case.alone == [
        (
            "".join(response["text_output"][sample] for response in responses),
            [
                token
                for response in responses
                for token in response["output_ids"][sample].tolist()
                if token >= 0
            ],
        )
        for sample in range(len(case.alone))
    ]


async def outcome(client, model, cases, number):
    rng = random.Random(number)
    if number % 5 == 0:
        params = {"max_tokens": 200, "ignore_eos": True}
        inputs = {
            "input_ids": [3 + number % 300] * 30,
            "sampling_parameters": params,
            "stream": number % 2 == 0,
        }
        try:
            await asyncio.wait_for(generate(client, model, inputs), rng.uniform(0, 0.3))
        except TimeoutError:  # it was waiting, being prefilled or decoding, as chance had it
            return "cancelled"
        return "outran_cancel"
    if number % 20 == 1:
        inputs, cause = rng.choice(MALFORMED)
        try:
            await generate(client, model, inputs)
        except InferenceServerException as error:
            return "refused" if cause in error.message() else "wrong"
        return "wrong"
    return "right" if await is_right(client, model, rng.choice(cases)) else "wrong"


def load(server, model, engine, requests=2000, clients=64):
    """The figures of a mixed load on `model`, a tiny `engine` served with a pool of `POOL_TOKENS`."""
    cases, outcomes, memory = make_cases(engine), Counter(), []
    numbers, before = iter(range(requests)), server.settled_metrics(model)

    async def one_client():
        async with grpc.InferenceServerClient(server.grpc_address) as client:
            for number in numbers:
                if number in (requests // 3, requests - 1):  # once warm, and at the end
                    memory.append(sum(process.memory_info().rss for process in server.processes()))
                try:
                    outcomes[await asyncio.wait_for(outcome(client, model, cases, number), PATIENCE)] += 1
                except TimeoutError:
                    outcomes["hung"] += 1
                    return

    async def all_clients():
        await asyncio.gather(*(one_client() for _ in range(clients)))

    asyncio.run(all_clients())
    after = server.settled_metrics(model)
    return {
        **{
            name: outcomes[name]
            for name in ("right", "cancelled", "outran_cancel", "refused", "wrong", "hung")
        },
        **{
            name: int(after[f"{name}_total"] - before[f"{name}_total"])
            for name in ("preemptions", "prefix_hit_tokens")
        },
        "cache_tokens_held": int(after["cache_tokens_used"]),
        "memory_growth_bytes": memory[-1] - memory[0] if len(memory) == 2 else None,
    }


def load_passes(figures):
    sound = not (figures["wrong"] or figures["hung"] or figures["cache_tokens_held"])
    return sound and figures["preemptions"] > 0 and figures["memory_growth_bytes"] < MAX_GROWTH_BYTES


def export(engine, repository, *options):
    done = commands.llmc("triton", engine, "-o", repository, "--name", "model", *options)
    if done.status:
        sys.exit(done.err)
    return repository


@click.group(help=__doc__)
def main():
    pass


@main.command("load")
@click.option("--requests", type=click.IntRange(100), default=2000)
@click.option("--clients", type=click.IntRange(1, 512), default=64)
def load_command(requests, clients):
    """Mixed requests to a tiny model, a fifth of them cancelled and a twentieth malformed."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = llmc.build(
            write_text_checkpoint(Path(scratch, "checkpoint")), Path(scratch, "engine"), "cpu"
        )
        repository = export(
            folder, Path(scratch, "models"), f"--kv-cache-tokens={POOL_TOKENS}", "--threads=1"
        )
        with running_server(repository) as server, llmc.load(folder, threads=1) as engine:
            figures = load(server, "model", engine, requests, clients)
    print(json.dumps(figures))
    sys.exit(not load_passes(figures))


@main.command()
@click.argument("folder", metavar="ENGINE", type=Path)
@click.option("--requests", type=click.IntRange(1, 1024), default=16, help="Sent together.")
@click.option("--input-tokens", type=click.IntRange(1), default=128)
@click.option("--output-tokens", type=click.IntRange(1), default=64)
@click.option(
    "--runs", type=click.IntRange(1), default=5, help="The median is reported, after one run to warm up."
)
def throughput(folder, requests, input_tokens, output_tokens, runs):
    """Output tokens a second on the same random prompts, with the ways of asking taking turns."""
    params, pool = (
        {"max_tokens": output_tokens, "ignore_eos": True},
        requests * (input_tokens + output_tokens + 64),
    )
    prompts = np.random.RandomState(0).randint(3, 127, (requests, input_tokens)).tolist()

    async def through_server(stream):
        shared = {"sampling_parameters": params, "stream": stream, "return_num_output_tokens": True}
        async with grpc.InferenceServerClient(server.grpc_address) as client:
            replies = await asyncio.gather(
                *(generate(client, "model", {"input_ids": p, **shared}) for p in prompts)
            )
        return sum(int(response["num_output_tokens"][0]) for responses in replies for response in responses)

    ways = {
        "python": lambda: sum(
            len(completion.token_ids) for completion in engine.generate(prompts, **params)
        ),
        "server": lambda: asyncio.run(through_server(False)),
        "server_streamed": lambda: asyncio.run(through_server(True)),
    }
    rates = {name: [] for name in ways}
    with tempfile.TemporaryDirectory() as scratch:
        options = "--heads=generate", f"--kv-cache-tokens={pool}", "--no-prefix-caching"
        with (
            running_server(export(folder, Path(scratch, "models"), *options)) as server,
            llmc.load(folder, kv_cache_tokens=pool, prefix_caching=False) as engine,
        ):
            for _ in range(runs + 1):
                for name, ask in ways.items():
                    start = time.perf_counter()
                    rates[name].append(ask() / (time.perf_counter() - start))
    medians = {name: statistics.median(measured[1:]) for name, measured in rates.items()}
    shares = {f"{name}_share": medians[name] / medians["python"] for name in ("server", "server_streamed")}
    print(json.dumps({name: round(value, 3) for name, value in (medians | shares).items()}))
    sys.exit(min(shares.values()) < 0.9)


if __name__ == "__main__":
    main()
