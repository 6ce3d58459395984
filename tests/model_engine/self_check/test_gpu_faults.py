"""The self-check of a GPU engine. Plain torch stands in for each Triton kernel, with one fault.

The real kernels pass the same checks in the GPU engine's own tests.
"""

import pytest
import torch
from msgspec.structs import replace

pytest.importorskip("triton")

from model_engine.backends.gpu.attention import backends as attention_backends
from model_engine.backends.gpu.engine import gpu_engine
from model_engine.backends.reference import kernels
from model_engine.backends.reference.kernels import TorchAttention
from model_engine.quantization.matrix import dense
from model_engine.sampling import gumbel, penalties
from model_engine.self_check import checker
from relay_protocol.errors import SettingsError
from tests.model_engine.backends.gpu.script import SMALL, config_on, overlapped
from tests.model_engine.backends.gpu.stand_ins import HostGpu
from tests.model_engine.tiny import load, write_model

FASTEST = {
    **dict.fromkeys(["norm", "activation", "rope", "attention", "sampling", "penalties"], "triton"),
    "mixed steps": "piecewise graphs",
    "decode steps": "full graphs",
}
EAGER = {"mixed steps": "eager", "decode steps": "eager"}


def rope_store(qkv, gains, eps, rope, kv, positions, slots, scales):
    real, scratch = slots >= 0, torch.empty_like(kv[:1])
    if real.any():
        kernels.rope_store(qkv[real], gains, eps, rope, kv, positions[real], slots[real], scales)
    return kernels.rope_store(qkv, gains, eps, rope, scratch, positions, slots * 0, scales)


class Attention:
    """Like a capturable kernel, it reads the rows' extents from the batch's tensors."""

    capturable = True

    def __init__(self, longer=0, scale=1):
        self._longer, self._scale = longer, scale

    def __call__(self, q, kv, batch, *options):
        sizes, stops = batch.offsets.diff().tolist(), batch.lengths.clamp(min=1).tolist()
        stops = [stop + self._longer * (stop % kv.shape[3] > 0) for stop in stops]
        spans = [(stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]
        return TorchAttention()(q * self._scale, kv, batch._replace(spans=spans), *options)


def does_not_compile(*_):
    raise RuntimeError("ptxas fatal\nand many more lines")


SOUND = {
    "pointwise.add_norm": lambda *arguments: kernels.add_norm(*arguments),
    "pointwise.act_and_mul": lambda *arguments: kernels.act_and_mul(*arguments),
    "pointwise.rope_store": rope_store,
    "gumbel.gumbel_max": lambda *arguments: gumbel.gumbel_max(*arguments),
    "penalties.penalize": lambda *arguments: penalties.penalize(*arguments),
}


@pytest.fixture
def start(llama, monkeypatch):
    def start(faults=None, attention=None, gpu=None, folder=llama[0], **options):
        for name, kernel in (SOUND | (faults or {})).items():
            monkeypatch.setattr(f"model_engine.backends.gpu.kernels.{name}", kernel)
        backends = attention or {"triton": Attention()}
        monkeypatch.setattr(attention_backends, "attention_backends", lambda *_: backends)
        return gpu_engine(config_on(torch.device("cpu"), folder, **options), gpu or HostGpu())

    return start


@pytest.fixture(scope="module")
def right_tokens(llama):
    return tokens_of(load(llama[0], **SMALL))


def tokens_of(engine):
    engine.pool.fill_(torch.nan)
    return [result.tokens for result in overlapped(engine)]


def test_sound_kernels_and_graphs_all_serve(start, right_tokens):
    engine = start()
    assert (engine.self_check.paths, engine.self_check.fallbacks) == (FASTEST, [])
    assert tokens_of(engine) == right_tokens


@pytest.mark.parametrize(
    ("name", "kernel", "part", "cause", "also"),
    [
        (
            "pointwise.add_norm",
            lambda x, residual, *rest: (kernels.add_norm(x, residual, *rest)[0], x),
            "norm",
            "the residual has a relative error",
            {},
        ),
        (
            "pointwise.act_and_mul",
            lambda x, activation: kernels.act_and_mul(x.flip(1), activation),
            "activation",
            "the output",
            {},
        ),
        (
            "pointwise.act_and_mul",
            does_not_compile,
            "activation",
            "raised RuntimeError: ptxas fatal",
            {},
        ),
        # Plain torch stores a padding token's KV in the last slot.
        ("pointwise.rope_store", lambda *a: kernels.rope_store(*a), "rope", "the stored KV", EAGER),
        ("pointwise.rope_store", lambda *a: rope_store(*a).flip(1), "rope", "a query", EAGER),
        ("gumbel.gumbel_max", lambda logits, _: logits.argmax(1), "sampling", "draws gave", {}),
        ("penalties.penalize", lambda *_: None, "penalties", "a row of logits", {}),
    ],
)
def test_a_wrong_kernel_gives_way_to_torch(start, right_tokens, name, kernel, part, cause, also):
    engine = start({name: kernel})
    [reason] = engine.self_check.fallbacks
    assert reason.startswith(f"{part} (triton) failed") and cause in reason and "\n" not in reason
    assert engine.self_check.paths == FASTEST | {part: "torch"} | also
    assert tokens_of(engine) == right_tokens


@pytest.mark.parametrize("wrong", [Attention(scale=1.01), Attention(longer=1)])
def test_wrong_attention_gives_way_to_the_next_backend_or_to_torch(start, right_tokens, wrong):
    check = start(attention={"flash-attn": wrong, "triton": Attention()}).self_check
    assert check.paths == FASTEST and check.fallbacks[0].startswith("attention (flash-attn) failed")
    engine = start(attention={"triton": wrong})
    slower = {"attention": "torch", "decode steps": "piecewise graphs"}
    assert engine.self_check.paths == FASTEST | slower
    assert tokens_of(engine) == right_tokens


def test_wrong_experts_give_way_to_torch_which_no_graph_can_hold(start, tmp_path):
    def with_swapped_weights(*matrices, deterministic):
        right = kernels.TorchExperts(*matrices)
        return lambda x, chosen, weights: right(x, chosen, weights.flip(1))

    write_model(tmp_path, "mixtral")
    engine = start({"experts.TritonExperts": with_swapped_weights}, folder=tmp_path)
    assert engine.self_check.paths == FASTEST | {"experts": "torch"} | EAGER
    assert tokens_of(engine) == tokens_of(load(tmp_path, **SMALL))


def linear_with(change=lambda matrix: matrix, error=lambda x: 0):
    """A stand-in for `TritonLinear` that may misread a quantized matrix, or add an error."""

    def build(weights, activation=None, deterministic=False):
        if not isinstance(matrix := weights.weight, torch.Tensor):
            matrix = dense(change(matrix))

        class Linear(kernels.TorchLinear):
            def __call__(self, x):
                out = (x[..., None, :] * matrix).sum(-1) + error(x)
                out = out if self.bias is None else out + self.bias
                return kernels.act_and_mul(out, activation) if activation else out

        return Linear(weights)

    return {"linear.TritonLinear": build}


@pytest.mark.slow
def test_a_product_that_misreads_its_codes_gives_way_to_torch(start, llama):
    assert start(linear_with(), quantization="int4").self_check.paths["linear"] == "triton"
    swapped = linear_with(lambda x: replace(x, codes=x.codes << 4 | x.codes >> 4))
    engine = start(swapped, quantization="int4")
    assert engine.self_check.paths == FASTEST | {"linear": "torch"}
    assert tokens_of(engine) == tokens_of(load(llama[0], quantization="int4", **SMALL))


@pytest.mark.slow
def test_a_wrong_scaled_mm_gives_way_to_triton(start):
    faults = linear_with() | {"scaled_mm.ScaledMmLinear": lambda _: does_not_compile}
    options = {"quantization": "fp8", "dtype": "bfloat16", "enforce_eager": True}
    check = start(faults, **options).self_check
    assert check.paths["linear"] == "triton"
    assert check.fallbacks[0].startswith("linear (scaled_mm) failed")


@pytest.mark.slow
@pytest.mark.parametrize("kv", ["int8", "fp8"])
def test_kernels_that_mix_up_the_kv_scales_give_way_to_torch(start, kv):
    class Swapping(Attention):
        def __call__(self, *arguments):
            return super().__call__(*arguments[:-1], arguments[-1].flip(0))

    options = {"kv_cache_dtype": kv, "max_model_len": 40}
    assert start(**options).self_check.paths == FASTEST
    faults = {"pointwise.rope_store": lambda *a: rope_store(*a[:-1], a[-1].flip(1))}
    paths = start(faults, {"triton": Swapping()}, **options).self_check.paths
    assert paths == FASTEST | {"rope": "torch", "attention": "torch"} | EAGER


def test_bits_that_depend_on_the_batch_stop_a_deterministic_start(start):
    class ByBatch(Attention):
        def __call__(self, q, *arguments):
            return super().__call__(q, *arguments) + 1e-7 * len(q)

    faults = linear_with(error=lambda x: 1e-7 * len(x))
    with pytest.raises(SettingsError, match="kernels for attention, linear, but") as refusal:
        start(faults, {"triton": ByBatch()}, deterministic=True)
    assert str(refusal.value).count("for a token alone") == 2


class FaultyGpu(HostGpu):
    """It captures the graphs of one class with `capture`."""

    def __init__(self, graphs, capture):
        super().__init__()
        self._graphs, self._capture = graphs, capture

    def capture(self, work):
        return self._capture(work) if work.func.__qualname__.startswith(self._graphs) else work


def never_replayed(work):
    work()
    return lambda: None


def with_stale_padding(work):
    """Padding keeps the inputs of the replay before."""
    graphs, last = work.func.__self__, None
    slots = graphs._inputs[-1]

    def replay():
        nonlocal last
        last = slots.copy_(torch.where(slots < 0, slots if last is None else last, slots)).clone()
        work()

    return replay


@pytest.mark.parametrize(
    ("capture", "cause"),
    [(never_replayed, "a hidden state"), (with_stale_padding, "the stored KV")],
)
@pytest.mark.parametrize(
    ("graphs", "part", "path"),
    [
        ("DecodeGraphs", "decode steps", "piecewise graphs"),
        ("PiecewiseGraphs", "mixed steps", "eager"),
    ],
)
def test_wrong_graphs_are_not_replayed(start, right_tokens, graphs, part, path, capture, cause):
    engine = start(gpu=FaultyGpu(graphs, capture))
    [reason] = engine.self_check.fallbacks
    assert reason.startswith(part) and cause in reason
    assert engine.self_check.paths == FASTEST | {part: path}
    assert tokens_of(engine) == right_tokens


def test_a_broken_capture_stops_the_start_and_enforce_eager_avoids_it(start, right_tokens):
    gpu = FaultyGpu("DecodeGraphs", does_not_compile)
    with pytest.raises(SettingsError, match=r"graphs for decode steps failed .* --enforce-eager"):
        start(gpu=gpu)
    engine = start(gpu=gpu, enforce_eager=True)
    assert engine.self_check.paths == FASTEST | EAGER and tokens_of(engine) == right_tokens


def test_a_kernel_that_kills_the_device_stops_the_start_and_is_named(start, monkeypatch):
    def illegal_address(*_, **__):
        monkeypatch.setattr(checker.torch, "ones", illegal_address)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    with pytest.raises(SettingsError, match=r"activation \(triton\) .* illegal memory .* unusable"):
        start({"pointwise.act_and_mul": illegal_address})
