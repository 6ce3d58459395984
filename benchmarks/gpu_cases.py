"""What `gpu.py` times, and the least time in which a machine could do it."""

from typing import Any, NamedTuple

from model_engine.config import ModelConfig

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}


class Case(NamedTuple):
    """Requests that arrive together. One output each times prefill; more times decode."""

    streams: int
    prompt: int
    outputs: int

    @property
    def is_prefill(self) -> bool:
        return self.outputs == 1

    @property
    def name(self) -> str:
        kind = "Prefill" if self.is_prefill else "Decode step"
        return f"{kind}, {self.streams} x {self.prompt} tokens"


class Workload(NamedTuple):
    device: str
    config: dict[str, Any]
    cases: list[Case]
    probe_bytes: int  # far more than any cache
    probe_side: int  # of the matrices that find the peak


FULL = Workload(
    "cuda",
    LLAMA_3_8B,
    [Case(1, 1024, 128), Case(64, 1024, 128), Case(1, 2048, 1), Case(4, 2048, 1)],
    probe_bytes=2**32,
    probe_side=8192,
)
DRY_RUN = Workload(
    "cpu",
    LLAMA_3_8B
    | {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 2},
    [Case(1, 32, 128), Case(4, 32, 128), Case(1, 64, 1), Case(4, 64, 1)],
    probe_bytes=2**28,
    probe_side=512,
)


class Machine(NamedTuple):
    name: str
    bandwidth: float  # bytes a second
    peak: float  # bfloat16 operations a second


class Timing(NamedTuple):
    seconds: float  # of a decode step, or until every prompt has its first token
    context: float  # a stream's mean length meanwhile

    @classmethod
    def of(cls, case: Case, times: list[list[float]]) -> "Timing":
        """From when each stream's tokens came. Decode counts only while every stream is running."""
        if [len(stream) for stream in times] != [case.outputs] * case.streams:
            raise RuntimeError(f"{case.name}: tokens are missing")
        all_began = max(stream[0] for stream in times)
        if case.is_prefill:
            return cls(all_began, case.prompt)
        one_ended = min(stream[-1] for stream in times)
        gaps = [
            (stream[i] - stream[i - 1], case.prompt + i)
            for stream in times
            for i in range(1, case.outputs)
            if all_began <= stream[i - 1] and stream[i] <= one_ended
        ]
        if len(gaps) < case.streams * case.outputs // 8:
            raise RuntimeError(f"{case.name}: the streams hardly ran together")
        return cls(*(sum(values) / len(gaps) for values in zip(*gaps, strict=True)))


def floor(case: Case, context: float, config: ModelConfig, machine: Machine) -> float:
    """Seconds: decode's bytes over the bandwidth, or prefill's operations over the peak."""
    c = config
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    layer = c.hidden_size * (2 * q + 2 * kv + 3 * c.mlp_size)
    head = c.hidden_size * c.vocab_size
    if not case.is_prefill:
        elements = c.layers * (layer + 2 * kv * case.streams * context) + head
        return 2 * elements / machine.bandwidth
    causal_pairs = context * (context + 1) / 2
    products = c.layers * (context * layer + 2 * q * causal_pairs) + head
    return 2 * case.streams * products / machine.peak
