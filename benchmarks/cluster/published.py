"""The simulator's step times beside published measurements of other engines on real GPUs.

    python -m benchmarks.cluster.published

docs/benchmarks/simulator.md gives the sources. The figures were copied from them, and not measured.
"""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.cluster.models import MODELS
from benchmarks.figures import print_header, print_row
from load_test.simulator.gpus import GPUS
from load_test.simulator.roofline import EngineTraits, Parallelism, Roofline
from relay_protocol.settings import WorkerSettings
from relay_protocol.step_time import StepWork

TUNED = EngineTraits(True, True, True, True)
FP8: dict[str, Any] = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
LMSYS_DECODE_WITHOUT_OVERLAP, LMSYS_PREFILL_WITHOUT_OVERLAP = 1.255, 1.31

# Each server has a fixed number of streams. The last item is its ms a token, by their number.
SERVERS: list[tuple[str, str, str, int, dict[str, Any], int, int, dict[int, float]]] = [
    ("TensorRT-LLM", "Llama 8B", "h100", 1, {}, 1024, 512, {8: 7.42, 32: 9.88, 128: 19.26}),
    ("TensorRT-LLM", "Llama 8B", "h100", 1, {}, 4096, 512, {8: 9.65, 32: 18.15, 64: 30.09}),
    ("vLLM", "Qwen3 32B", "h100", 2, {}, 1024, 1024, {8: 15.90, 32: 20.06, 128: 37.84}),
    ("vLLM", "Qwen3 32B", "h100", 4, {}, 4096, 1024, {8: 11.79, 32: 18.72, 128: 46.41}),
    ("NIM", "Llama 70B", "h100", 2, FP8, 5000, 500, {1: 18.58, 25: 38.75, 50: 59.73}),
    ("vLLM", "Llama 70B", "h100", 4, FP8, 1024, 1024, {4: 11.78, 16: 13.19, 64: 19.51}),
    ("vLLM", "Llama 70B", "h100", 8, FP8, 8192, 1024, {4: 10.22, 16: 15.85, 64: 34.48}),
    ("TensorRT-LLM", "Llama 70B", "h200", 2, FP8, 8192, 1024, {4: 14.00, 16: 22.62, 64: 59.12}),
    ("vLLM", "gpt-oss-120b", "h200", 4, {}, 1024, 1024, {4: 3.93, 16: 5.60, 64: 9.48}),
    ("SGLang", "DeepSeek-V3", "h200", 8, {}, 1024, 1024, {4: 10.29, 16: 16.63, 64: 32.99}),
]

Comparison = tuple[str, str, list[tuple[float, float]]]  # with each (published, predicted) in ms


def roofline(model: str, gpu: str, shape: Parallelism, flags: dict[str, Any]) -> Roofline:
    return Roofline(MODELS[model], GPUS[gpu], shape, WorkerSettings(**flags), TUNED)


def token_gap(device: Roofline, streams: int, prompt: int, output: int) -> float:
    """In each of a reply's gaps there is a decode step, and a share of the others' prompts."""
    decodes = StepWork(streams, streams * (prompt + output // 2))
    plain, mixed = (device.step_seconds([x]) for x in (decodes, decodes.with_chunk(0, prompt)))
    return 1000 * (plain + (streams - 1) / output * (mixed - plain))


def comparisons() -> Iterator[Comparison]:
    for engine, model, gpu, tp, flags, prompt, output, gaps in SERVERS:
        device = roofline(model, gpu, Parallelism(tp), flags)
        name = f"{engine}: {model}{', FP8' * bool(flags)}, {tp} × {gpu.upper()}"
        load = f"gap: {prompt:,} in, {output:,} out, {' / '.join(map(str, gaps))} streams"
        yield name, load, [(ms, token_gap(device, n, prompt, output)) for n, ms in gaps.items()]

    device = roofline("Llama 70B", "h100", Parallelism(2), FP8)
    prompts = [
        (ms, 1000 * device.step_seconds([StepWork().with_chunk(0, tokens)]))
        for tokens, ms in ((500, 47.77), (5000, 406.77))
    ]
    yield "NIM: Llama 70B, FP8, 2 × H100", "first token: 500 / 5,000 in", prompts

    # LMSYS gives tokens a second for eight GPUs, and what overlapping two batches gained.
    device = roofline("DeepSeek-V3", "h100", Parallelism(1, 72, True), {})
    step = 8 * 256 / 22_282 * LMSYS_DECODE_WITHOUT_OVERLAP
    pair = 1000 * step, 1000 * device.step_seconds([StepWork(256, 256 * 2000)])
    yield "SGLang: DeepSeek-V3, 72 × H100, EP", "decode step: 256 rows a GPU, of 2,000", [pair]
    device = roofline("DeepSeek-V3", "h100", Parallelism(1, 32, True), {})
    work = StepWork(0, 16_384, 16_384, 16_384 * 2048)
    step = 8 * work.tokens / 50_302 * LMSYS_PREFILL_WITHOUT_OVERLAP
    pair = 1000 * step, 1000 * device.step_seconds([work])
    yield "SGLang: DeepSeek-V3, 32 × H100, EP", "prefill step: 4 × 4,096 tokens a GPU", [pair]


def main() -> None:
    print_header("Deployment", "Figure", "Published, ms", "Simulated, ms", "Error")
    errors: list[float] = []
    for name, load, pairs in comparisons():
        own = [predicted / published - 1 for published, predicted in pairs]
        sides = (" / ".join(f"{ms:,.1f}" for ms in side) for side in zip(*pairs, strict=True))
        print_row(name, load, *sides, " / ".join(f"{error:+.0%}" for error in own))
        errors += own
    sizes = list(map(abs, errors))
    print(
        f"\nOf {len(errors)} figures, the median is {statistics.median(sizes):.0%} off, and the"
        f" worst {max(sizes):.0%}. The mean error is {statistics.fmean(errors):+.0%}."
    )


if __name__ == "__main__":
    main()
