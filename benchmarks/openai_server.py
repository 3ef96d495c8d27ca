"""What the OpenAI server and a JSON Schema cost, against plain generation in the same process.

    python -m benchmarks.openai_server ENGINE

It starts its own server on loopback, prints its figures as JSON, and exits with 1 if a target is missed.
"""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import click
import numpy as np

import llmc
from tests.serving.openai.server import serving

TARGETS = {"server_share": 0.95, "schema_share": 0.9}
SCHEMA_BATCH = 8
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "role": {"enum": ["cook", "pilot"]},
    },
    "required": ["name", "age", "role"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}  # so that every answer runs to max_tokens


async def stream(url, body):
    """The tokens of one streamed completion. A bare socket, since a client library would take the server's cores."""
    address, content = urlsplit(url), json.dumps(body).encode()
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {address.netloc}\r\nConnection: close\r\n"
    writer.write(
        f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content
    )
    reply = await reader.read()
    writer.close()
    events = [line.removeprefix(b"data: ") for line in reply.splitlines() if line.startswith(b"data: {")]
    if not events:
        raise click.ClickException(reply.decode(errors="replace"))
    return json.loads(events[-1])["usage"]["completion_tokens"]


def median_rates(ways, runs):
    """Each way returns its count of tokens. They take turns, after a round to warm up."""
    rates = {name: [] for name in ways}
    for _ in range(runs + 1):
        for name, way in ways.items():
            start = time.perf_counter()
            rates[name].append(way() / (time.perf_counter() - start))
    return {name: statistics.median(measured[1:]) for name, measured in rates.items()}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("folder", metavar="ENGINE", type=Path)
@click.option("--streams", type=click.IntRange(SCHEMA_BATCH, 1024), default=32)
@click.option("--input-tokens", type=click.IntRange(1), default=32)
@click.option("--output-tokens", type=click.IntRange(1), default=64)
@click.option("--runs", type=click.IntRange(1), default=3)
def main(folder, streams, input_tokens, output_tokens, runs):
    prompts = np.random.RandomState(0).randint(3, 127, (streams, input_tokens)).tolist()
    chats = [
        [{"role": "user", "content": f"List the people of ship {n} as JSON."}] for n in range(SCHEMA_BATCH)
    ]
    pool = streams * (input_tokens + output_tokens + 128)

    def in_process(given, **params):
        return sum(
            len(sample.token_ids) for sample in engine.generate(given, max_tokens=output_tokens, **params)
        )

    async def through_server():
        body = {"max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        return sum(
            await asyncio.gather(*(stream(server.url, body | {"prompt": prompt}) for prompt in prompts))
        )

    ways = {
        "python": lambda: in_process(prompts, ignore_eos=True),
        "server": lambda: asyncio.run(through_server()),
        "free": lambda: in_process(chats, ignore_eos=True),
        "schema": lambda: in_process(chats, json_schema=PEOPLE),
    }
    with (
        serving(folder, "--kv-cache-tokens", pool, "--no-prefix-caching") as server,
        llmc.load(folder, kv_cache_tokens=pool, prefix_caching=False) as engine,
    ):
        rates = median_rates(ways, runs)
    shares = {
        "server_share": rates["server"] / rates["python"],
        "schema_share": rates["schema"] / rates["free"],
    }
    print(json.dumps({name: round(value, 3) for name, value in (rates | shares).items()}))
    sys.exit(any(shares[name] < target for name, target in TARGETS.items()))


if __name__ == "__main__":
    main()
