"""A checkpoint's config, with the sizes that every model has."""

from __future__ import annotations

from typing import Any

from llmc.base.json_config import JsonConfig

MAX_VOCABULARY = 1 << 22
MAX_LAYERS = 512
MAX_CONTEXT = 1 << 24


class Config(JsonConfig):
    def with_values(self, **values: Any) -> Config:
        return Config({**self.values, **values}, self.where, self.path)

    def numbers(self, key: str, count: int) -> list[float]:
        entries = self._entries(key, count, f"a list of {count} numbers")
        return [entries.number(index) for index in entries.values]

    def indices(self, key: str) -> list[int]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(type(index) is int and index >= 0 for index in value):
            self.refuse(key, "a list of whole numbers from 0")
        return value

    def per_layer(self, key: str) -> Config:
        """A list with an entry for each layer, as a section whose keys are "0", "1" and so on."""
        return self._entries(key, self.layers, f"a list of {self.layers} entries, one for each layer")

    def _entries(self, key: str, count: int, expectation: str) -> Config:
        value = self.get(key)
        if not isinstance(value, list) or len(value) != count:
            self.refuse(key, expectation)
        entries = {str(index): entry for index, entry in enumerate(value)}
        return Config(entries, self.where, f"{self.path}{key}.")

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
