"""The kernels compile for each generation of GPU, with the arguments that their launchers pass."""

import importlib.util
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from model_engine.backends.gpu.kernels import attention, penalties, pointwise
from model_engine.backends.gpu.kernels.experts import TritonExperts
from model_engine.backends.gpu.kernels.gumbel import gumbel_max
from model_engine.backends.gpu.kernels.linear import TritonLinear
from model_engine.backends.gpu.kernels.recurrence import recurrence
from model_engine.backends.gpu.kernels.scaled_mm import ScaledMmLinear
from model_engine.layers.kernels import RecurrenceWeights
from model_engine.loader.weights import LinearWeights
from model_engine.quantization.matrix import NIBBLE_LEVELS, QuantizedMatrix
from model_engine.sampling.gumbel import SamplingMetadata
from model_engine.spec import RecurrenceSpec, SoftmaxSpec
from tests.model_engine.backends.gpu.stand_ins import compiling, interpreting
from tests.model_engine.tiny import GREEDY, batch_of, row

# The most shared memory that a program can get, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 120: 99}

# Heads, KV heads, head size, hidden size, MLP size, vocabulary, q and k norms.
LLAMA_8B = 32, 8, 128, 4096, 14336, 128256, False
ODD = 14, 2, 240, 896, 4864, 151936, True


def launch_attention(dtype, block_size, heads, kv_heads, dim, extends=1, sinks=None, **softmax):
    batch = batch_of([row([0] * 3)] * extends + [row([0] * 3, 2)], block_size, decodes=1)
    kv = torch.empty(1, kv_heads, 32, 2, block_size, dim, dtype=dtype)[:, :, 1]
    q = kv.new_empty(len(batch.tokens), heads, dim)
    attention.attention(q, kv, batch, SoftmaxSpec(dim**-0.5, **softmax), sinks, 256, 132)
    return kv, batch


def launch_all(dtype, block_size, heads, kv_heads, dim, hidden, mlp, vocab, normed):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    kv, batch = launch_attention(dtype, block_size, heads, kv_heads, dim)
    gains = (empty(dim), empty(dim)) if normed else (None, None)
    qkv = empty(4, (heads + 2 * kv_heads) * dim)
    pointwise.rope_store(qkv, gains, 1e-5, torch.empty(3, dim), kv, batch.positions, batch.slots)
    for residual in (None, empty(4, hidden)):
        pointwise.add_norm(empty(4, hidden), residual, empty(hidden), 1e-5)
    pointwise.act_and_mul(empty(4, 2 * mlp), "silu")
    counts = torch.empty(1, vocab, dtype=torch.int32)
    penalties.penalize(torch.empty(1, vocab), counts[0, :1], counts, torch.empty(1, 3))
    gumbel_max(
        torch.empty(1, vocab), SamplingMetadata.of([(GREEDY, 0, 0)], vocab, torch.device("cpu"))
    )


def resources(kernel, folder):
    """A kernel's resource usage, such as REG, and STACK (the bytes that a thread spills)."""
    file = folder / "kernel.cubin"
    file.write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file]
    report = subprocess.check_output(command, text=True)
    return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", report)}


def tiles_in_flight(kernel):
    """For each loop over keys: how many later tiles of KV are still loading while one is used.

    A loop commits a group of copies for K and one for V, and its wait names how many groups may
    stay pending. A stalled loop has asynchronous copies too, but it waits for all of them.
    """
    loops = re.findall(r"^( +)[^\n]*scf\.for (.*?)^\1}", kernel.asm["ttgir"], re.M | re.S)
    waits = [re.findall(r"async_wait.*num = (\d+)", body) for _, body in loops]
    return [min(map(int, pending), default=0) // 2 for pending in waits]


def assert_overlapped_within_shared_memory(kernels, capability):
    assert tiles_in_flight(kernels["_extend"]) == [1, 1]
    assert tiles_in_flight(kernels["_decode"]) == [1]
    assert_within_shared_memory(kernels, capability)


def assert_within_shared_memory(kernels, capability):
    for name, kernel in kernels.items():
        assert kernel.metadata.shared <= SHARED_KIB[capability] * 1024, name


@pytest.mark.parametrize(("capability", "spill"), [(80, 128), (89, 128), (90, 0)])
@pytest.mark.slow
def test_llama_8b_overlaps_its_loads_on_tensor_cores_and_in_registers(tmp_path, capability, spill):
    with compiling(capability) as kernels:
        launch_all(torch.bfloat16, 16, *LLAMA_8B)
    assert len(kernels) == 9
    assert_overlapped_within_shared_memory(kernels, capability)
    for name, kernel in kernels.items():
        assert resources(kernel, tmp_path)["STACK"] <= spill, name
    assert ("wgmma" if capability == 90 else "mma.sync") in kernels["_extend"].asm["ptx"]
    assert "mma.sync" in kernels["_decode"].asm["ptx"]
    for name in ("_extend", "_decode"):  # Each thread copies 16 bytes of KV at a time.
        assert "cp.async.cg" in kernels[name].asm["ptx"]
    # The noise needs logarithms of numbers near 1, where the hardware's own has no precision.
    assert "lg2.approx" not in kernels["_gumbel_max"].asm["ptx"]


@pytest.mark.parametrize(
    ("capability", "heads", "kv_heads", "dim"),
    [(86, 8, 4, 256), (89, 128, 1, 128), (90, 14, 2, 64), (90, 8, 4, 256), (120, 32, 8, 128)],
)
@pytest.mark.slow
def test_other_gpus_and_heads_overlap_their_loads(capability, heads, kv_heads, dim):
    with compiling(capability) as kernels:
        launch_attention(torch.bfloat16, 16, heads, kv_heads, dim)
    assert_overlapped_within_shared_memory(kernels, capability)


@pytest.mark.slow
def test_windows_caps_sinks_and_partial_rotation_compile():
    with compiling(90) as kernels:
        options = {"sinks": torch.empty(8), "window": 128, "soft_cap": 50.0}
        kv, batch = launch_attention(torch.bfloat16, 16, 8, 2, 64, **options)
        qkv, rope = kv.new_empty(4, 12 * 64), torch.empty(3, 32)
        pointwise.rope_store(qkv, (None, None), 0.0, rope, kv, batch.positions, batch.slots)
    assert tiles_in_flight(kernels["_extend"]) == tiles_in_flight(kernels["_decode"]) == [1]
    assert_within_shared_memory(kernels, 89)


@pytest.mark.parametrize(
    ("capability", "tokens", "activation"),
    [(80, 1, "gelu_tanh"), (89, 512, "silu"), (90, 512, "clamped_swiglu")],
)
@pytest.mark.slow
def test_experts_run_on_tensor_cores_and_in_registers(tmp_path, capability, tokens, activation):
    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    gate_up = LinearWeights(empty(8, 2 * 768, 2880), empty(8, 2 * 768))
    experts = TritonExperts(gate_up, LinearWeights(empty(8, 2880, 768)), activation)
    with compiling(capability) as kernels:
        experts(empty(tokens, 2880), torch.zeros(tokens, 2).long(), torch.empty(tokens, 2))
    assert len(kernels) == 2
    assert_within_shared_memory(kernels, capability)
    for kernel in kernels.values():
        assert resources(kernel, tmp_path)["STACK"] == 0
        assert "mma" in kernel.asm["ptx"] and "cp.async.cg" in kernel.asm["ptx"]


def test_a_small_decode_overlaps_its_loads():
    with compiling(90) as kernels:
        launch_attention(torch.bfloat16, 16, 2, 1, 32, extends=0)
    assert tiles_in_flight(kernels["_decode"]) == [1]


def rebuilt(folder, old, new):
    """A copy of the attention module, with one piece of its source replaced."""
    source = Path(attention.__file__).read_text()
    assert old in source
    file = folder / "stalled_attention.py"
    file.write_text(source.replace(old, new))
    spec = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.attention


STALLS = {
    "late block ids": (
        "blocks, upcoming = upcoming, _block_ids(table, entry_stride, first + G.keys, stop, G)",
        "blocks = _block_ids(table, entry_stride, first, stop, G)",
    ),
    "too few stages": ("num_stages=3", "num_stages=2"),
}


@pytest.mark.parametrize("stall", STALLS)
@pytest.mark.parametrize(
    ("shape", "extends"), [((2, 1, 32), 0), pytest.param(LLAMA_8B[:3], 1, marks=pytest.mark.slow)]
)
def test_a_stalled_build_is_told_apart(tmp_path, monkeypatch, stall, shape, extends):
    monkeypatch.setattr(attention, "attention", rebuilt(tmp_path, *STALLS[stall]))
    with compiling(90) as kernels:
        launch_attention(torch.bfloat16, 16, *shape, extends)
    assert "cp.async.cg" in kernels["_decode"].asm["ptx"]  # That instruction alone proves nothing.
    assert tiles_in_flight(kernels["_decode"]) == [0]
    if extends:
        assert tiles_in_flight(kernels["_extend"]) == [0, 0]


@pytest.mark.parametrize(("capability", "dtype"), [(89, torch.float16), (90, torch.float32)])
@pytest.mark.slow
def test_odd_shapes_compile_and_float32_avoids_tf32(capability, dtype):
    with compiling(capability) as kernels:
        launch_all(dtype, 5, *ODD)
    assert_within_shared_memory(kernels, 89)
    for name, kernel in kernels.items():
        assert ".tf32" not in kernel.asm["ptx"], name


@triton.jit
def _count(out):
    tl.store(out, tl.sum(tl.cumsum(tl.arange(0, 4), 0), 0))


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, no test uses the interpreter")
def test_the_interpreter_leaves_triton_able_to_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    out = torch.zeros(1, dtype=torch.int32)
    with interpreting():
        _count[(1,)](out)
    assert out.item() == 10
    assert "TRITON_INTERPRET" not in os.environ
    with compiling(90) as kernels:
        _count[(1,)](out)
    assert "st.global" in kernels["_count"].asm["ptx"]


@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.slow
def test_deepseeks_latent_and_real_recurrences_fit(capability):
    batch = batch_of([row([0] * 3), row([0] * 3, 2)], 16, decodes=1)
    kv = torch.empty(1, 1, 61, 1, 16, 576, dtype=torch.bfloat16)[:, :, 1]
    with compiling(capability) as kernels:
        softmax = SoftmaxSpec(0.1, value_dim=512)
        attention.attention(kv.new_empty(4, 16, 576), kv, batch, softmax, None, 256, 132)
        pointwise.store_latent(kv.new_empty(4, 576), kv, batch.slots)
        for kind, heads, key_heads, dim in ("delta", 32, 16, 128), ("mamba2", 48, 1, 64):
            sizes = {"heads": heads, "key_heads": key_heads, "key_dim": 128, "value_dim": dim}
            spec = RecurrenceSpec(kind=kind, taps=4, **sizes)
            x = kv.new_empty(4, spec.channels + heads * (1 + spec.is_delta))
            states = torch.empty(1, heads, 36, spec.head_state)[:, :, 1]
            recurrence(x, states, batch.segments, spec, RecurrenceWeights(*torch.empty(5, 16)))
    assert len(kernels) == 6
    assert_within_shared_memory(kernels, capability)


def packed(kind, group, *rows, **optional):
    """A matrix of 4,096 inputs. `optional` gives the types of its zeros or row scales."""
    codes = torch.empty(*rows, 2048 if kind in NIBBLE_LEVELS else 4096, dtype=torch.uint8)
    scales = torch.empty(*rows, 4096 // group, dtype=torch.bfloat16)
    extras = {name: torch.empty_like(scales, dtype=dtype) for name, dtype in optional.items()}
    return LinearWeights(QuantizedMatrix(kind, codes, scales, 4096, torch.bfloat16, **extras))


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_quantized_products_run_on_tensor_cores_and_in_registers(tmp_path, capability):
    x = torch.empty(512, 4096, dtype=torch.bfloat16)
    experts = TritonExperts(packed("fp4", 32, 2, 8192), packed("fp4", 32, 2, 4096), "silu")
    with compiling(capability) as kernels:
        TritonLinear(packed("int8", 64, 256))(x[:1])
        TritonLinear(packed("int4", 128, 256, zeros=torch.uint8), "silu")(x)
        TritonLinear(packed("normal4", 64, 256), "silu")(x[:1])
        TritonLinear(packed("fp8", 4096, 256))(x)
        TritonLinear(packed("fp4", 16, 256, row_scales=torch.float32))(x)
        experts(x[:1], torch.zeros(1, 2).long(), torch.empty(1, 2))
    assert len(kernels) == 7
    assert_within_shared_memory(kernels, 89)
    for name, kernel in kernels.items():
        assert resources(kernel, tmp_path)["STACK"] == 0, name
        assert "mma" in kernel.asm["ptx"] and "e4m3" not in kernel.asm["ptx"]
        assert re.search(r"async_copy_global_to_local.*ptr<i8>", kernel.asm["ttgir"]), name


@pytest.mark.parametrize("capability", [89, 90])
@pytest.mark.slow
def test_scaled_mm_gets_arguments_that_torch_takes_for_cuda(capability):
    """A meta tensor is checked by the rules for CUDA."""
    matrix = packed("fp8", 4096, 256).weight.map(lambda x: x.to("meta"))
    x = torch.empty(3, 4096, dtype=torch.bfloat16, device="meta")
    with compiling(capability) as kernels:
        assert ScaledMmLinear(LinearWeights(matrix))(x).shape == (3, 256)
    assert list(kernels) == ["_quantize_tokens"]


@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float8_e4m3fn), (90, torch.int8)])
@pytest.mark.slow
def test_8_bit_kv_compiles_and_overlaps_its_loads(capability, dtype):
    batch = batch_of([row([0] * 3), row([0] * 3, 2)], 16, decodes=1)
    kv, scales = torch.empty(1, 8, 32, 2, 16, 128, dtype=dtype)[:, :, 1], torch.empty(2, 8, 128)
    qkv, rope = torch.empty(4, 48 * 128, dtype=torch.bfloat16), torch.empty(3, 128)
    with compiling(capability) as kernels:
        where = batch.positions, batch.slots
        q = pointwise.rope_store(qkv, (None, None), 0.0, rope, kv, *where, scales)
        pointwise.store_latent(q[:, 0], kv, batch.slots, scales)
        attention.attention(q, kv, batch, SoftmaxSpec(0.1), None, 256, 132, scales)
    assert_overlapped_within_shared_memory(kernels, capability)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.slow
def test_a_deterministic_kernel_is_one_program_for_every_batch(capability):
    kv = torch.empty(1, 8, 32, 2, 16, 128, dtype=torch.bfloat16)[:, :, 1]
    spec = RecurrenceSpec(kind="delta", taps=4, heads=2, key_heads=1, key_dim=128, value_dim=128)
    states, weights = torch.empty(1, 2, spec.head_state), RecurrenceWeights(*torch.empty(5, 16))
    router, heads = LinearWeights(torch.empty(8, 4096)), LinearWeights(kv.new_empty(32, 512, 128))
    programs = []
    for tokens in (1, 80):
        batch = batch_of([row([0] * 80, 80 - tokens)], 16, decodes=int(tokens == 1))
        q, x = kv.new_empty(tokens, 32, 128), kv.new_empty(tokens, spec.channels + 4)
        with compiling(capability) as kernels:
            attention.attention(q, kv, batch, SoftmaxSpec(0.1), None, 256, 132, None, True)
            TritonLinear(router, deterministic=True)(q.flatten(1).float())
            TritonLinear(heads, deterministic=True)(q)
            recurrence(x, states, batch.segments, spec, weights, deterministic=True)
        programs.append({name: kernel.hash for name, kernel in kernels.items()})
    assert len(kernels) == 4 and programs[0] == programs[1]
    assert tiles_in_flight(kernels["_extend"]) == [1]
    assert_within_shared_memory(kernels, capability)
