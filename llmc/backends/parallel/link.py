"""The gloo group over which the driver and the workers exchange messages. The driver is its last member."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as distributed

from llmc.backends.parallel.launch import LOOPBACK, Membership, loopback_interface
from llmc.backends.parallel.messages import Message, decode
from llmc.weights.recipes import Array

PATIENCE = timedelta(minutes=30)  # for machines to arrive, and for the slowest rank to load
_CONNECTING = timedelta(seconds=60)
_FOREVER = timedelta(days=36500)  # an engine may idle


def host_store() -> tuple[distributed.Store, int]:
    """A store and its port. Left to itself, torch would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return distributed.TCPStore(
        LOOPBACK, port, None, True, PATIENCE, master_listen_fd=listener.detach()
    ), port


def open_store(member: Membership, driver: bool) -> distributed.Store:
    """torchrun's agent hosts the store, unless it was told to leave that to rank 0."""
    hosts = driver and not member.loopback and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    store = distributed.TCPStore(member.host, member.port, None, hosts, PATIENCE, multi_tenant=True)
    return distributed.PrefixStore(member.prefix, store)


def arrival(member: int) -> str:
    """The key that a member sets once it is ready to connect."""
    return f"arrived/{member}"


class Link:
    """Its calls raise RuntimeError once the other side has gone."""

    def __init__(self, store: distributed.Store, member: int, ranks: int, loopback: bool) -> None:
        store.set(arrival(member), "")
        store.wait([arrival(other) for other in range(ranks + 1)])
        settings = _CONNECTING
        if loopback:
            settings = distributed.ProcessGroupGloo._Options()
            settings._devices = [distributed.ProcessGroupGloo.create_device(interface=loopback_interface())]
            settings._timeout = _CONNECTING
        self._group = distributed.ProcessGroupGloo(
            distributed.PrefixStore("link", store), member, ranks + 1, settings
        )

    def send(self, member: int, encoded: Array) -> Callable[[], None]:
        """Starts at once. The returned function waits, and must be kept until the message has been received."""
        parts = torch.tensor([len(encoded)]), torch.from_numpy(encoded)
        sends = [self._group.send([part], member, 0) for part in parts]

        def wait() -> None:
            for send in sends:
                send.wait(_FOREVER)

        return wait

    def receive(self, member: int) -> Message:
        size = torch.zeros(1, dtype=torch.int64)
        self._group.recv([size], member, 0).wait(_FOREVER)
        encoded = np.empty(int(size), np.uint8)
        self._group.recv([torch.from_numpy(encoded)], member, 0).wait(_FOREVER)
        return decode(encoded)
