"""A checkpoint's config, read key by key with types, limits and upstream's defaults."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from llmc.base.errors import LlmcError, brief

MAX_SIZE = 1 << 20
MAX_VOCABULARY = 1 << 22
MAX_LAYERS = 512
MAX_CONTEXT = 1 << 24


class Config:
    """A key that is absent takes the family's default. One that is null takes the reader's fallback."""

    def __init__(self, values: Mapping[str, Any], where: str = "config.json", path: str = "") -> None:
        self.values, self.where, self.path = values, where, path

    def with_defaults(self, defaults: Mapping[str, Any]) -> Config:
        return Config({**defaults, **self.values}, self.where, self.path)

    def get(self, key: str, fallback: Any = None) -> Any:
        value = self.values.get(key)
        return fallback if value is None else value

    def refuse(self, key: str, expectation: str) -> NoReturn:
        found = f"is {brief(self.values[key])}" if key in self.values else "is missing"
        raise LlmcError(f"`{self.path}{key}` in {self.where} {found}; llmc needs {expectation}.")

    def size(self, key: str, fallback: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = self.get(key, fallback)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= most:
            self.refuse(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, fallback: float | None = None, *, most: float = 1e30) -> float:
        value = self.get(key, fallback)
        if type(value) not in (int, float) or not 1e-30 <= value <= most or not math.isfinite(value):
            self.refuse(key, f"a positive number up to {most:g}")
        return float(value)

    def optional_number(self, key: str) -> float:
        """0 where the option is off."""
        return 0.0 if self.get(key) is None else self.number(key)

    def flag(self, key: str, fallback: bool = False) -> bool:
        value = self.get(key, fallback)
        if value not in (True, False):
            self.refuse(key, "true or false")
        return bool(value)

    def choice(self, key: str, supported: Collection[str], fallback: str | None = None) -> str:
        value = self.get(key, fallback)
        if not isinstance(value, str) or value.lower() not in supported:
            self.refuse(key, "one of " + ", ".join(supported))
        return value.lower()

    def unsupported(self, *keys: str) -> None:
        """Refuse options that would change the computation, unless they are off."""
        for key in keys:
            if self.get(key, False) is not False:
                self.refuse(key, "it to be off, since that option is not implemented")

    def token_ids(self, key: str) -> list[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            self.refuse(key, "a token id or a list of them")
        return [token for token in ids if token >= 0]

    def section(self, key: str) -> Config:
        value = self.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "an object")
        return Config(value, self.where, f"{self.path}{key}.")

    def per_layer(self, key: str) -> Config:
        """A list with an entry for each layer, as a section whose keys are "0", "1" and so on."""
        value = self.get(key)
        if not isinstance(value, list) or len(value) != self.layers:
            self.refuse(key, f"a list of {self.layers} entries, one for each layer")
        return Config({str(index): entry for index, entry in enumerate(value)}, self.where, f"{self.path}{key}.")

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", most=MAX_LAYERS)

    @property
    def hidden(self) -> int:
        return self.size("hidden_size", most=1 << 16)

    @property
    def vocabulary(self) -> int:
        return self.size("vocab_size", most=MAX_VOCABULARY)

    @property
    def context(self) -> int:
        return self.size("max_position_embeddings", 4096, most=MAX_CONTEXT)

    @property
    def rope_context(self) -> int:
        """The same key as rope reads it: where it is absent, the family's `default_context`."""
        return self.size("max_position_embeddings", self.size("default_context", 4096), most=MAX_CONTEXT)
