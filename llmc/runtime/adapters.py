"""Loads and unloads adapters while the engine runs."""

import secrets
from pathlib import Path

from llmc.base.errors import LlmcError, brief
from llmc.format.manifest import Manifest
from llmc.runtime.jobs import LoadedAdapter
from llmc.runtime.loop import Loop

MAX_NAME_LENGTH = 4096  # the command line names an adapter by its path


class AdapterTable:
    def __init__(self, manifest: Manifest, loop: Loop) -> None:
        self._manifest, self._loop = manifest, loop
        self._by_name: dict[str, LoadedAdapter] = {}

    @property
    def names(self) -> list[str]:
        return list(self._by_name)

    def find(self, name: str | None) -> LoadedAdapter | None:
        return None if name is None else self._loaded(name)

    def _loaded(self, name: str) -> LoadedAdapter:
        adapter = self._by_name.get(name) if isinstance(name, str) else None
        if adapter is None:
            raise LlmcError(f"No adapter {brief(name)} is loaded. Loaded: {', '.join(self.names) or 'none'}.")
        return adapter

    def load(self, name: str, folder: Path) -> None:
        if not self._manifest.adapter_slots:
            raise LlmcError("This engine has no room for adapters. Build it with --adapter-slots N.")
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
            raise LlmcError(
                f"An adapter's name must be a string of 1 to {MAX_NAME_LENGTH} characters, not {brief(name)}."
            )
        self._loop.call(lambda: self._fill(name, folder))

    def _fill(self, name: str, folder: Path) -> None:
        if name in self._by_name:
            raise LlmcError(f"An adapter named {name!r} is already loaded. Unload it first.")
        scheduler = self._loop.scheduler
        taken = {job.slot for job in (*scheduler.running, *scheduler.waiting)}
        taken |= {adapter.slot for adapter in self._by_name.values()}
        slot = next((slot for slot in range(self._manifest.adapter_slots) if slot not in taken), None)
        if slot is None:
            raise LlmcError(
                f"All {self._manifest.adapter_slots} adapter slots are in use. "
                "Unload an adapter and let its requests end, or build with more --adapter-slots."
            )
        self._loop.executor.load_adapter(slot, folder)
        self._by_name[name] = LoadedAdapter(name, slot, secrets.token_bytes(16))

    def unload(self, name: str) -> None:
        """Requests that already run with it finish with it."""

        def remove() -> None:
            self._loaded(name).loaded = False
            del self._by_name[name]

        self._loop.call(remove)
