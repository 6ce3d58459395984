"""Quantized weights and 8-bit KV on the Triton kernels, against plain torch."""

import pytest
import torch
import triton
import triton.language as tl
from msgspec.structs import replace

from model_engine.backends.cpu.engine import reference_engine
from model_engine.backends.gpu.engine import gpu_engine
from model_engine.backends.gpu.kernels import pointwise
from model_engine.backends.gpu.kernels.attention import attention
from model_engine.backends.gpu.kernels.eight_bit import load_kv, pool_arguments
from model_engine.backends.gpu.kernels.experts import TritonExperts
from model_engine.backends.gpu.kernels.linear import TritonLinear, for_quantized_weights
from model_engine.backends.gpu.kernels.scaled_mm import ScaledMmLinear, with_scaled_mm
from model_engine.backends.reference.kernels import TORCH_KERNELS as REFERENCE
from model_engine.backends.reference.kernels import TorchLinear, act_and_mul
from model_engine.loader.weights import LinearWeights
from model_engine.quantization.kv import KV_DTYPES, encode
from model_engine.quantization.matrix import NIBBLE_LEVELS, QuantizedMatrix
from model_engine.quantization.quantize import quantize
from model_engine.quantization.schemes import WeightFormat
from model_engine.self_check.checker import require_close
from model_engine.spec import SoftmaxSpec
from tests.model_engine.backends.gpu.script import SMALL, config_on
from tests.model_engine.backends.gpu.test_kernels import scattered
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import batch_of, config_of, random_tokens, row

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3}
# A kind, its groups in 144 columns, the type of its scales, and its optional tensors.
FORMATS = [
    ("int8", 1, torch.float32, ()),
    ("int8", 9, torch.bfloat16, ("zeros",)),
    ("int4", 3, torch.float16, ("zeros",)),
    ("normal4", 3, torch.bfloat16, ()),
    ("fp8", 1, torch.float32, ()),
    ("fp4", 9, torch.bfloat16, ("row_scales",)),
]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def random_matrix(form, dtype, *rows, inputs=139, columns=144):
    """It has every code but FP8's NaN, in its padding too."""
    kind, groups, scale_type, optional = form
    is_4_bit = kind in NIBBLE_LEVELS
    codes = torch.randint(256, (*rows, columns // (1 + is_4_bit)), dtype=torch.uint8)
    if kind == "fp8":
        codes[codes & 127 == 127] = 0
    scales = ((0.5 + torch.rand(*rows, groups)) / 300).to(scale_type)
    extras = {
        "zeros": torch.randint(16 if is_4_bit else 256, scales.shape, dtype=torch.uint8),
        "row_scales": 0.5 + torch.rand(*rows, 1),
    }
    return QuantizedMatrix(kind, codes, scales, inputs, dtype, **{x: extras[x] for x in optional})


def both_forms(matrix, device):
    """The matrix with a bias: packed on the device, and in float32 on the host."""
    bias = torch.randn(matrix.shape[:-1]).to(matrix.dtype)
    packed = LinearWeights(matrix.map(lambda x: x.to(device)), bias.to(device))
    return packed, LinearWeights(matrix.dequantize(), bias.float())


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: f"{form[0]}-{form[1]}")
@pytest.mark.parametrize(
    ("dtype", "tokens", "activation"), [(torch.float32, 3, None), (torch.float16, 67, "silu")]
)
def test_a_product_dequantizes_each_format(device, form, dtype, tokens, activation):
    packed, exact = both_forms(random_matrix(form, dtype, 70), device)
    x = torch.randn(tokens, 139).to(dtype)
    expected = TorchLinear(exact)(x.float())
    expected = act_and_mul(expected, activation) if activation else expected
    actual = TritonLinear(packed, activation)(x.to(device))
    require_close("a product", actual.cpu(), expected, TOLERANCE[dtype])


def test_a_product_rotates_its_input_for_rotated_weights(device):
    rotated = quantize(torch.randn(20, 70).bfloat16(), WeightFormat("int8", 64))
    assert rotated.rotated
    packed, exact = both_forms(replace(rotated, dtype=torch.float32), device)
    x = torch.randn(2, 70)
    require_close("it", TritonLinear(packed)(x.to(device)).cpu(), TorchLinear(exact)(x), 1e-5)


@pytest.mark.parametrize("form", [FORMATS[2], FORMATS[5]], ids=["int4", "fp4"])
def test_quantized_experts(device, form):
    shapes = [(2 * 35, 139), (139, 35)]
    matrices = [random_matrix(form, torch.float32, 3, rows, inputs=n) for rows, n in shapes]
    packed, exact = zip(*(both_forms(each, device) for each in matrices), strict=True)
    weights, chosen = torch.rand(2, 3).topk(2)
    given = torch.randn(2, 139), chosen, weights
    actual = TritonExperts(*packed, "silu")(*(each.to(device) for each in given))
    require_close("an output", actual.cpu(), REFERENCE.experts(*exact, "silu")(*given), 1e-5)


def test_each_matrix_takes_the_fastest_product_that_fits_it():
    build = with_scaled_mm(for_quantized_weights(REFERENCE), act_and_mul).linear
    for form, dtype, rows, expected in [
        (FORMATS[4], torch.float16, 32, ScaledMmLinear),
        (FORMATS[4], torch.float16, 33, TritonLinear),
        (FORMATS[4], torch.float32, 32, TritonLinear),
        (("fp8", 3, torch.float32, ()), torch.float16, 32, TritonLinear),
        (FORMATS[0], torch.float16, 32, TritonLinear),
    ]:
        assert type(build(LinearWeights(random_matrix(form, dtype, rows)))) is expected
    assert type(build(LinearWeights(torch.zeros(32, 32)))) is TorchLinear


def test_scaled_mm_gives_each_token_its_own_scale(device, gpu):
    if gpu.capability < (8, 9):
        pytest.skip("this GPU has no FP8 arithmetic")
    packed, exact = both_forms(random_matrix(FORMATS[4], torch.float16, 48), device)
    x = (torch.randn(4, 139) * torch.tensor([[0], [1e-3], [1], [1e3]])).half()
    for bias in (slice(1), slice(2)):
        actual = ScaledMmLinear(LinearWeights(*packed[bias]))(x.to(device))
        expected = TorchLinear(LinearWeights(*exact[bias]))(x.float())
        require_close("a product", actual.cpu(), expected, 0.05)


@triton.jit
def _widen(out, cells):
    at = tl.arange(0, 256)
    tl.store(out + at, load_kv(cells + at, at < 256, tl.float32))


@pytest.mark.parametrize("dtype", KV_DTYPES.values(), ids=str)
def test_every_code_and_every_tie_converts_as_in_torch(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(dtype)
    widened, is_number = torch.empty(256, device=device), ~codes.float().isnan()
    _widen[(1,)](widened, pool_arguments(codes, widened)[0])
    assert torch.equal(widened[is_number], codes.float()[is_number])

    levels = widened[is_number].sort().values
    ties = (levels[1:] + levels[:-1]) / 2
    x = torch.cat([levels, ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), levels * 99])
    scales = torch.full((1, 1, len(x)), 0.5, device=device)
    kv = torch.zeros(1, 1, 1, 1, len(x), dtype=dtype, device=device)
    pointwise.store_latent(x[None] / 2, kv, x.new_zeros(1, dtype=torch.int32), scales)
    expected = encode(x / 2, scales, dtype)
    assert torch.equal(kv.view(torch.uint8).flatten(), expected.view(torch.uint8).flatten())


@pytest.mark.parametrize("dtype", KV_DTYPES.values(), ids=str)
def test_rope_stores_8_bit_kv(device, dtype):
    batch = batch_of([row([0] * 7, 3, blocks=[1, 0])], 5, device)
    qkv, rope = torch.randn(4, 9 * 24, device=device), torch.rand(7, 12, device=device)
    scales = (0.2 + torch.rand(2, 3, 24, device=device)) / 60
    pools = torch.zeros(2, 2, 3, 2, 5, 24, dtype=dtype, device=device)
    for store, kv in zip((pointwise.rope_store, REFERENCE.rope_store), pools, strict=True):
        store(qkv, (None, None), 0.0, rope, kv, batch.positions, batch.slots, scales)
    assert pools[0].float().any() and torch.equal(*pools.float())


@pytest.mark.parametrize(
    ("dtype", "served", "heads", "value_dim"),
    [(torch.int8, torch.float32, 2, None), (torch.float8_e4m3fn, torch.float16, 1, 16)],
)
def test_attention_folds_in_the_scales(device, dtype, served, heads, value_dim):
    rows, blocks = scattered([(60, 70), (69, 70)], 5)
    scales = (0.5 + torch.rand(1 if value_dim else 2, heads, 24)) / 40
    kv = encode(torch.randn(blocks, heads, len(scales), 5, 24), torch.tensor(1 / 40), dtype)
    q, softmax = torch.randn(11, 4, 24).to(served), SoftmaxSpec(0.3, value_dim=value_dim)
    on_device = q.to(device), kv.to(device), batch_of(rows, 5, device, decodes=1), softmax
    actual = attention(*on_device, None, 16, 1, scales.to(device))
    expected = REFERENCE.attention(q.float(), kv, batch_of(rows, 5), softmax, None, scales)
    require_close("an output", actual.cpu(), expected, TOLERANCE[served])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "quantization", "kv", "path"),
    [("float32", "int4", "int8", "triton"), ("float16", "fp8", "fp8", "scaled_mm")],
)
def test_an_engine_calibrates_and_passes_the_self_check(
    tmp_path, device, gpu, ordered_dots, dtype, quantization, kv, path
):
    """The int4 engine is deterministic too, so its checks also compare bits."""
    small = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}
    write_case(tmp_path, "qwen3", num_hidden_layers=1, **small)
    options = {"quantization": quantization, "kv_cache_dtype": kv, "dtype": dtype}
    options |= {"max_batch_size": 2, "max_model_len": 8, "max_prefill_tokens": 8}
    options["deterministic"] = quantization == "int4"
    engine = gpu_engine(config_on(device, tmp_path, **options), gpu)
    assert engine.graphs and engine.piecewise and not engine.self_check.fallbacks
    assert engine.self_check.paths["linear"] == path or gpu.capability < (8, 9)
    assert engine.pool.dtype == KV_DTYPES[kv] and engine.format.kv_scales

    reference, prompt = reference_engine(config_of(tmp_path, **SMALL | options)), random_tokens(7)
    logits = [
        each.model.logits(each.forward(batch_of([row(prompt, blocks=[3, 1])], 4, each.pool.device)))
        for each in (engine, reference)
    ]
    require_close("the logits", logits[0].cpu(), logits[1], 0.15 if kv == "fp8" else 0.02)
