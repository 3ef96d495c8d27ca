"""The attributes of Experts, which its kernels and its lowering read."""

from dataclasses import dataclass

MAX_EXPERTS = 1024
MAX_TOP_K = 32


@dataclass(frozen=True)
class Routed:
    top_k: int
    normalize: int
    function: str
    format: str = "dense"
    round_input: int = 0

    def scratch_parts(
        self, tokens: int, experts: int, inner: int, hidden: int, element_bytes: int
    ) -> list[int]:
        """Bytes for the choices, their weights, the experts' counts and queues, and the two products."""
        choices = tokens * self.top_k
        sizes = [4 * choices, 4 * choices, 4 * experts, 4 * experts * tokens]
        sizes += [choices * inner * element_bytes, choices * hidden * element_bytes]
        return [size + -size % 256 for size in sizes]
