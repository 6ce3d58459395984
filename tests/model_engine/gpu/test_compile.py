"""The kernels compile for A100 and H100, with the arguments that their launchers really pass."""

import os
import re
import subprocess

import pytest
import torch
import triton
import triton.language as tl

from model_engine.gpu import penalties, pointwise
from model_engine.gpu.attention import attention
from model_engine.gpu.gumbel import gumbel_max
from model_engine.gumbel import Dice
from tests.model_engine.gpu.stand_ins import compiling, interpreting
from tests.model_engine.tiny import GREEDY, batch_of, row

SHARED_BYTES = 99 * 1024  # the least that a program gets, on any card from Ampere on

# Heads, KV heads, head size, hidden size, MLP size, vocabulary, q and k norms.
LLAMA_8B = 32, 8, 128, 4096, 14336, 128256, False
ODD = 14, 2, 240, 896, 4864, 151936, True


def launch_all(dtype, block_size, heads, kv_heads, dim, hidden, mlp, vocab, normed):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    batch = batch_of([row([0] * 3), row([0] * 3, 2)], block_size, decodes=1)
    kv = empty(1, kv_heads, 32, 2, block_size, dim)[:, :, 1]
    gains = (empty(dim), empty(dim)) if normed else (None, None)
    qkv = empty(4, (heads + 2 * kv_heads) * dim)
    q = pointwise.rope_store(qkv, gains, 1e-5, torch.empty(3, dim), kv, batch)
    attention(q, kv, batch, 256, 132)
    for residual in (None, empty(4, hidden)):
        pointwise.add_norm(empty(4, hidden), residual, empty(hidden), 1e-5)
    pointwise.gated(empty(4, 2 * mlp))
    counts = torch.empty(1, vocab, dtype=torch.int32)
    penalties.penalize(torch.empty(1, vocab), counts[0, :1], counts, torch.empty(1, 3))
    gumbel_max(torch.empty(1, vocab), Dice.of([(GREEDY, 0, 0)], vocab, torch.device("cpu")))


def resources(kernel, folder):
    """Such as REG, and STACK: the bytes a thread spills."""
    file = folder / "kernel.cubin"
    file.write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file]
    report = subprocess.check_output(command, text=True)
    return {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", report)}


@pytest.mark.parametrize(("capability", "spill"), [(80, 128), (90, 0)])
@pytest.mark.slow
def test_llama_8b_uses_tensor_cores_and_stays_in_registers(tmp_path, capability, spill):
    with compiling(capability) as kernels:
        launch_all(torch.bfloat16, 16, *LLAMA_8B)
    assert len(kernels) == 8
    for name, kernel in kernels.items():
        assert kernel.metadata.shared <= SHARED_BYTES, name
        assert resources(kernel, tmp_path)["STACK"] <= spill, name
    assert ("wgmma" if capability == 90 else "mma.sync") in kernels["_extend"].asm["ptx"]
    assert "mma.sync" in kernels["_decode"].asm["ptx"]
    for name in ("_extend", "_decode"):  # KV arrives ahead of its use, 16 bytes a thread
        assert "cp.async.cg" in kernels[name].asm["ptx"]
    # The noise needs logarithms of numbers near 1, where the hardware's own has no precision.
    assert "lg2.approx" not in kernels["_gumbel_max"].asm["ptx"]


@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float16), (90, torch.float32)])
def test_odd_shapes_compile_and_float32_avoids_tf32(capability, dtype):
    with compiling(capability) as kernels:
        launch_all(dtype, 5, *ODD)
    for name, kernel in kernels.items():
        assert kernel.metadata.shared <= SHARED_BYTES, name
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
