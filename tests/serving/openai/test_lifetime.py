"""Keys, full queues, clients that leave or stall, and the end of the server."""

import json
import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, takewhile

import psutil
import pytest

from tests.serving.openai.server import serving, wait_for

COMPLETIONS = "/v1/completions"
ENDLESS = {"model": "chat", "prompt": "the fox", "max_tokens": 16000, "ignore_eos": True}


def send(server, path, body):
    """A connection that has sent a request, and reads only when told to."""
    connection, data = socket.socket(), json.dumps(body).encode()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
    headers = {
        "Host": "llmc",
        "Content-Type": "application/json",
        "Content-Length": len(data),
        "Authorization": "Bearer k",
    }
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
    connection.sendall("\r\n".join(lines).encode() + data)
    return connection


def is_data(line):
    """The other lines of a stream are its headers, and the size of each write."""
    return line.startswith(b"data: ")


def is_idle(server):
    return not any(
        map(server.metric, ("llmc_requests_running", "llmc_requests_waiting", "llmc_cache_tokens_used"))
    )


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_frees_the_blocks(server, stream):
    before = server.metric("llmc_generated_tokens_total")
    with send(server, COMPLETIONS, ENDLESS | {"stream": stream}):
        wait_for(lambda: server.metric("llmc_cache_tokens_used"))
    wait_for(lambda: is_idle(server))
    assert server.metric("llmc_generated_tokens_total") - before < ENDLESS["max_tokens"] / 2


def test_stalled_reader_holds_nobody_up(server):
    """Its events come to more than the sockets can hold."""
    before = server.metric("llmc_generated_tokens_total")
    with send(
        server, COMPLETIONS, ENDLESS | {"stream": True, "n": 16, "max_tokens": 128, "logprobs": 100}
    ) as slow:
        wait_for(lambda: server.metric("llmc_generated_tokens_total") - before == 16 * 128)
        assert server.post(COMPLETIONS, **ENDLESS | {"max_tokens": 2})["usage"]["completion_tokens"] == 2
        wait_for(lambda: is_idle(server))
        # Its backlog is then written in parts, between which others are served.
        lines = takewhile(lambda line: b"[DONE]" not in line, slow.makefile("rb"))
        events = [len([*run]) for is_event, run in groupby(filter(bytes.strip, lines), is_data) if is_event]
        assert sum(events) == 16 * 128 and max(events) <= 32


def test_metrics_count_requests_and_time_tokens(server):
    names = "llmc_time_to_first_token_seconds_count", "llmc_time_between_tokens_seconds_count"

    def counts():
        answered = server.metric("llmc_http_requests_total", route=COMPLETIONS, status="200")
        return [answered, *(server.metric(name, model="chat") for name in names)]

    before = counts()
    server.post(COMPLETIONS, **ENDLESS | {"max_tokens": 4, "n": 2})
    assert [new - old for new, old in zip(counts(), before, strict=True)] == [1, 2, 6]


def test_key_queue_and_sigterm(folders):
    limits = "--max-batch-size", 1, "--max-waiting", 1, "--kv-cache-tokens", 16384, "--threads", 1
    with serving(
        folders["chat"], "--name", "chat", *limits, env=os.environ | {"LLMC_API_KEY": "k"}
    ) as server:
        assert server.url.startswith("http://127.0.0.1:") and server.http.get("/health").status_code == 200
        for path in "/v1/models", "/metrics", "/openapi.json", "/absent":
            assert server.http.get(path).status_code == 401
        server.http.headers["Authorization"] = "Bearer wrong"
        assert server.post(COMPLETIONS, 401, prompt="a")["error"]["code"] == "invalid_api_key"
        server.http.headers["Authorization"] = "Bearer k"
        with ThreadPoolExecutor(1) as pool, send(server, COMPLETIONS, ENDLESS) as running:
            wait_for(lambda: server.metric("llmc_requests_running"))
            waiting = pool.submit(server.post, COMPLETIONS, **ENDLESS | {"max_tokens": 50})
            wait_for(lambda: server.metric("llmc_requests_waiting"))
            refused = server.http.post(COMPLETIONS, json={"prompt": "a"})
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            server.process.send_signal(signal.SIGTERM)
            connections = psutil.Process(server.process.pid).net_connections
            wait_for(lambda: all(connection.status != psutil.CONN_LISTEN for connection in connections()))
            running.close()
            assert waiting.result()["usage"]["completion_tokens"] == 50
        assert server.process.wait(60) == 0


def test_request_that_outlasts_the_shutdown_gets_503(folders):
    limits = "--shutdown-seconds", 1, "--kv-cache-tokens", 16384, "--threads", 1
    with serving(folders["chat"], "--name", "chat", *limits) as server:
        with send(server, COMPLETIONS, ENDLESS | {"n": 64}) as connection:
            wait_for(lambda: server.metric("llmc_requests_running"))
            server.process.send_signal(signal.SIGTERM)
            assert connection.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait(60) == 0


@pytest.mark.clients
def test_mixed_requests_with_disconnects_leave_nothing_held(server):
    chat = {"model": "chat", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 6}

    def visit(seed):
        rng = random.Random(seed)
        text = " ".join(rng.choices(["the", "fox", "dogs", "🦊"], k=rng.randrange(1, 40)))
        path, body = rng.choice(
            [
                ("/v1/chat/completions", chat | {"n": 2, "stream": rng.random() < 0.5}),
                ("/v1/chat/completions", chat | {"model": "tuned", "regex": f"[a-z]+{seed}"}),
                ("/v1/responses", {"model": "chat", "input": text, "max_output_tokens": 6, "stream": True}),
                (
                    COMPLETIONS,
                    {"model": "chat", "prompt": text, "echo": True, "logprobs": 2, "max_tokens": 2},
                ),
                ("/v1/embeddings", {"model": "chat", "input": [text, "a"]}),
                ("/v1/rerank", {"model": "ranker", "query": "a", "documents": [text]}),
            ]
        )
        if rng.random() < 0.7:
            assert server.http.post(path, json=body).status_code == 200
            return
        body = rng.choice([(path, body), (COMPLETIONS, ENDLESS | {"stream": rng.random() < 0.5})])
        with send(server, *body) as connection:
            if body[1].get("stream"):
                connection.recv(100)

    def memory_after(seeds):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(visit, seeds))
        wait_for(lambda: is_idle(server))
        return psutil.Process(server.process.pid).memory_info().rss

    warm = memory_after(range(1000))  # by now each cache has filled
    assert memory_after(range(1000, 2000)) - warm < 16 << 20
