"""The cases that the benchmark times, and their floors: the least time a machine could take."""

from typing import Any, NamedTuple

from msgspec import Struct

from model_engine.spec import ModelSpec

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
_LLAMA_3_1B = LLAMA_3_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
_SMOLLM2_360M = LLAMA_3_8B | {
    "vocab_size": 49152,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "tie_word_embeddings": True,
}


class TimingCase(NamedTuple):
    """Requests that arrive together. With one output token, prefill is timed; with more, decode."""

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


class DoctorWorkload(NamedTuple):
    model: str  # the name of the model that `config` describes
    device: str
    config: dict[str, Any]
    cases: list[TimingCase]
    probe_bytes: int  # the size of the bandwidth test, far above any cache's
    probe_side: int  # the side of the square matrices that measure peak speed
    nixl_backend: str = "UCX"


_GPU_CASES = [
    TimingCase(1, 1024, 128),
    TimingCase(64, 1024, 128),
    TimingCase(1, 2048, 1),
    TimingCase(4, 2048, 1),
]
_CPU_CASES = [TimingCase(1, 64, 32), TimingCase(8, 16, 32), TimingCase(1, 256, 1)]


def workload_for(gpu_bytes: int | None) -> DoctorWorkload:
    """The largest workload that a GPU of this size holds. Without a GPU, one for the CPU."""
    if gpu_bytes is None:
        return DoctorWorkload("SmolLM2-360M", "cpu", _SMOLLM2_360M, _CPU_CASES, 2**30, 512)
    if gpu_bytes < 36 * 2**30:
        return DoctorWorkload("Llama-3.2-1B", "cuda", _LLAMA_3_1B, _GPU_CASES, 2**30, 8192)
    return DoctorWorkload("Llama-3-8B", "cuda", LLAMA_3_8B, _GPU_CASES, 2**32, 8192)


class Roofline(Struct, frozen=True):
    """The measured limits of a device."""

    name: str
    bandwidth: float  # bytes a second
    peak: float  # operations a second, in bfloat16 or float32, whichever is faster


class CaseTiming(NamedTuple):
    seconds: float  # one decode step, or the wait until every prompt has its first token
    context: float  # the mean sequence length during that time

    @classmethod
    def of(cls, case: TimingCase, times: list[list[float]]) -> "CaseTiming":
        """Use each token's arrival time. Decode counts only while every stream is running."""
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


def floor(case: TimingCase, context: float, config: ModelSpec, machine: Roofline) -> float:
    """The floor in seconds: decode's bytes / bandwidth, or prefill's operations / peak."""
    c = config
    q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
    layers, head = len(c.layers), c.hidden_size * c.vocab_size
    if not case.is_prefill:
        elements = c.layer_weights(case.streams) + layers * 2 * kv * case.streams * context + head
        return 2 * elements / machine.bandwidth
    causal_pairs = context * (context + 1) / 2
    products = context * c.layer_weights(1) + layers * 2 * q * causal_pairs + head
    return 2 * case.streams * products / machine.peak
