"""Each Triton kernel against the plain torch reference."""

import mmap
import random

import pytest
import torch
import triton
import triton.language as tl

from model_engine.backends.gpu.kernels import gumbel, penalties, pointwise
from model_engine.backends.gpu.kernels.attention import attention
from model_engine.backends.gpu.kernels.experts import TritonExperts
from model_engine.backends.gpu.kernels.gumbel import kth_smallest_in_memory, noise
from model_engine.backends.reference.kernels import TORCH_KERNELS as REFERENCE
from model_engine.backends.reference.kernels import act_and_mul
from model_engine.loader.weights import LinearWeights
from model_engine.sampling import gumbel as reference_gumbel
from model_engine.sampling import penalties as reference_penalties
from model_engine.sampling.gumbel import SamplingMetadata
from model_engine.spec import SoftmaxSpec
from relay_protocol.requests import SamplingParams
from tests.model_engine.backends.gpu.stand_ins import counting_loads
from tests.model_engine.tiny import batch_of, row

ACTIVATIONS = "silu", "gelu_tanh", "clamped_swiglu"
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@pytest.fixture(params=TOLERANCE, ids=str)
def dtype(request, device):
    if request.param == torch.bfloat16 and device.type == "cpu":
        pytest.skip("needs a GPU: Triton's interpreter has no bfloat16 arithmetic")
    return request.param


def assert_close(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.cpu().float(), expected, atol=tolerance, rtol=tolerance)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def scattered(spans, block_size, first_block=0):
    """Rows over shuffled blocks, and how many blocks they take."""
    counts = [-(-stop // block_size) for _, stop in spans]
    tables = (torch.randperm(sum(counts)) + first_block).split(counts)
    rows = [row([0] * b, a, b, table.tolist()) for (a, b), table in zip(spans, tables, strict=True)]
    return rows, sum(counts)


def fill(kv, rows):
    """Random KV for the rows' tokens. The rest of their last blocks is left as it is."""
    whole = batch_of([row(r.tokens, blocks=r.blocks) for r in rows], kv.shape[3], kv.device)
    at = whole.slots // kv.shape[3], slice(None), slice(None), whole.slots % kv.shape[3]
    kv[at] = torch.randn_like(kv[at])


@pytest.mark.parametrize(
    ("kv_heads", "group", "dim", "block_size"),
    [(2, 4, 128, 16), (1, 7, 80, 5), (3, 1, 64, 1), (1, 3, 256, 128), (1, 20, 8, 32)],
)
def test_attention_of_a_mixed_batch(device, dtype, kv_heads, group, dim, block_size):
    extends = [(0, 1), (0, 67), (130, 131), (63, 65), (128, 150)]
    decodes = [(0, 1), (300, 301), (63, 64), (64, 65)]
    rows, blocks = scattered(extends + decodes, block_size, first_block=1)
    kv = torch.full((blocks + 1, kv_heads, 2, 2, block_size, dim), torch.nan, dtype=dtype)
    fill(kv[:, :, 1], rows)
    q = 2 * torch.randn(sum(r.stop - r.start for r in rows), kv_heads * group, dim).to(dtype)
    batch = batch_of(rows, block_size, device, len(decodes))
    softmax = SoftmaxSpec(dim**-0.5)
    actual = attention(q.to(device), kv.to(device)[:, :, 1], batch, softmax, None, 16, processors=1)
    on_host = kv[:, :, 1].float(), batch_of(rows, block_size)
    assert_close(actual, REFERENCE.attention(q.float(), *on_host, softmax))


@pytest.mark.parametrize(
    ("window", "soft_cap", "has_sinks"), [(1, None, False), (70, 3.0, True), (None, None, True)]
)
def test_windows_caps_and_sinks(device, window, soft_cap, has_sinks):
    rows, blocks = scattered([(0, 90), (128, 150), (0, 1), (300, 301), (69, 70), (70, 71)], 1)
    kv = torch.empty(blocks, 2, 2, 1, 32)
    fill(kv, rows)
    for each in rows:  # No kernel may read what the window has left behind.
        kv[each.blocks[: max(0, each.start + 1 - (window or each.stop))]] = torch.nan
    q, softmax = 2 * torch.randn(116, 6, 32), SoftmaxSpec(0.3, window, soft_cap)
    sinks = 4 + torch.randn(6) if has_sinks else None
    on_device = q.to(device), kv.to(device), batch_of(rows, 1, device, decodes=4), softmax
    actual = attention(*on_device, sinks.to(device) if has_sinks else None, 16, processors=2)
    assert_close(actual, REFERENCE.attention(q, kv, batch_of(rows, 1), softmax, sinks))


@pytest.mark.parametrize(("heads", "rank", "rotary"), [(20, 64, 16), (3, 22, 6)])
def test_attention_over_latents(device, dtype, heads, rank, rotary):
    rows, blocks = scattered([(0, 37), (70, 75), (0, 1), (150, 151)], 5)
    kv = torch.full((blocks, 1, 1, 5, rank + rotary), torch.nan, dtype=dtype)
    fill(kv, rows)
    q, softmax = torch.randn(44, heads, rank + rotary).to(dtype), SoftmaxSpec(0.2, value_dim=rank)
    batch = batch_of(rows, 5, device, decodes=2)
    actual = attention(q.to(device), kv.to(device), batch, softmax, None, 16, processors=2)
    assert_close(actual, REFERENCE.attention(q.float(), kv.float(), batch_of(rows, 5), softmax))


@pytest.mark.parametrize(
    ("experts", "top_k", "tokens", "activation"),
    [(9, 3, 1, "silu"), (5, 2, 37, "gelu_tanh"), (3, 2, 110, "clamped_swiglu"), (1, 1, 3, "silu")],
)
def test_experts(device, dtype, experts, top_k, tokens, activation):
    hidden, size, has_bias = 72, 65, activation == "clamped_swiglu"

    def matrices(outputs, inputs, deviation):
        weight = torch.randn(experts, outputs, inputs) * deviation / inputs**0.5
        return weight.to(dtype), *[torch.randn(experts, outputs).to(dtype)] * has_bias

    projections = matrices(2 * size, hidden, 4), matrices(hidden, size, 0.1)
    x = torch.randn(tokens, hidden).to(dtype)
    weights, chosen = (torch.randn(tokens, experts) + torch.arange(experts)).softmax(1).topk(top_k)

    def run(build, on, dtype):
        moved = (LinearWeights(*(each.to(on, dtype) for each in pair)) for pair in projections)
        return build(*moved, activation)(x.to(on, dtype), chosen.to(on), weights.to(on))

    assert_close(run(TritonExperts, device, dtype), run(REFERENCE.experts, "cpu", torch.float32))


@pytest.mark.parametrize("processors", [1, 20])
def test_a_long_decode_in_few_pieces_or_many(device, processors):
    rows, blocks = scattered([(2500, 2501), (2, 3)], 16)
    kv = torch.full((blocks, 1, 2, 16, 32), torch.nan)
    fill(kv, rows)
    q = 4 * torch.randn(2, 2, 32)
    batch, softmax = batch_of(rows, 16, device, 2), SoftmaxSpec(32**-0.5)
    actual = attention(q.to(device), kv.to(device), batch, softmax, None, 2, processors)
    assert_close(actual, REFERENCE.attention(q, kv, batch_of(rows, 16), softmax))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotated", "normed"),
    [(8, 2, 128, 128, 0), (9, 3, 80, 80, 1), (4, 1, 80, 20, 1)],
)
def test_rope_store(device, dtype, heads, kv_heads, dim, rotated, normed):
    rows, blocks = scattered([(3, 12), (40, 41)], 5)
    qkv = torch.randn(10, (heads + 2 * kv_heads) * dim).to(dtype)
    rope, gains = torch.rand(41, rotated), torch.rand(2, dim) + 0.5
    expected_pool = torch.randn(blocks, kv_heads, 2, 2, 5, dim).to(dtype).float()
    pool = expected_pool.to(device, dtype, copy=True)

    def run(kernel, qkv, pool):
        batch, on = batch_of(rows, 5, pool.device), pool.device
        norms = tuple(gains.to(on)) if normed else (None, None)
        return kernel(qkv, norms, 0.1, rope.to(on), pool[:, :, 1], batch.positions, batch.slots)

    expected = run(REFERENCE.rope_store, qkv.float(), expected_pool)
    actual = run(pointwise.rope_store, qkv.to(device), pool)
    assert_close(actual, expected)
    assert_close(pool, expected_pool)


def test_a_pool_of_more_than_2_to_the_32_elements(device):
    shape, dim = (2**16 + 8, 2, 32, 2, 16, 32), 32
    if device.type == "cpu":  # only the pages that are touched take memory
        pages = mmap.mmap(-1, 2 * torch.Size(shape).numel())
        pool = torch.frombuffer(pages, dtype=torch.float16).view(shape)
    else:
        pool = torch.empty(shape, dtype=torch.float16, device=device)
    near = [row([0] * 20, 0, 19, [0, 1]), row([0] * 20, 19, 20, [0, 1])]
    far = [row([0] * 20, r.start, r.stop, [2**15 + 3, 2**16 + 7]) for r in near]
    qkv, rope = torch.randn(20, 8 * dim).half(), torch.rand(20, dim)

    small, batch = torch.zeros(2, 2, 2, 16, dim), batch_of(near, 16)
    q = REFERENCE.rope_store(
        qkv.float(), (None, None), 0, rope, small, batch.positions, batch.slots
    )
    expected = REFERENCE.attention(q, small, batch, softmax := SoftmaxSpec(dim**-0.5))
    kv, batch = pool[:, :, 31], batch_of(far, 16, device, decodes=1)
    qkv, rope = qkv.to(device), rope.to(device)
    q = pointwise.rope_store(qkv, (None, None), 0, rope, kv, batch.positions, batch.slots)
    assert_close(kv[2**15 + 3], small[0])
    assert_close(kv[2**16 + 7, :, :, :4], small[1, :, :, :4])
    assert_close(attention(q, kv, batch, softmax, None, 2, processors=1), expected)


@pytest.mark.parametrize("width", [96, 4096, 5000])
def test_norms_and_gate(device, dtype, width):
    host = [torch.randn(size).to(dtype) for size in [(3, width), (3, width), width]]
    x, residual, weight = (tensor.to(device) for tensor in host)
    wide = [tensor.float() for tensor in host]
    fused = pointwise.add_norm(x, residual, weight, 0.1)
    for actual, expected in zip(fused, REFERENCE.add_norm(*wide, 0.1), strict=True):
        assert_close(actual, expected)
    alone, _ = pointwise.add_norm(x, None, weight, 0.1)
    assert_close(alone, REFERENCE.add_norm(wide[0], None, wide[2], 0.1)[0])
    for activation in ACTIVATIONS:
        assert_close(pointwise.act_and_mul(x * 8, activation), act_and_mul(wide[0] * 8, activation))


@triton.jit
def _write_noise(out, keys, SIZE: tl.constexpr):
    tokens = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    tl.store(out + tokens, noise(keys, tokens))


def test_gumbel_noise_is_the_references(device):
    keys = SamplingMetadata.of(
        [(SamplingParams(max_tokens=1, seed=2**63 + 5), 1, 9)], 1, device
    ).keys
    actual = torch.empty(2**18, device=device)
    _write_noise[(2**6,)](actual, keys, 2**12)
    expected = reference_gumbel.noise(keys.cpu(), 2**18)[0]
    torch.testing.assert_close(actual.cpu(), expected, atol=2e-6, rtol=2e-7)


def test_gumbel_max_draws_what_the_reference_draws(device):
    filters = [
        {"temperature": 0, "top_k": 5},
        {"temperature": 1e-40},
        {"temperature": 1},
        {"temperature": 2, "top_k": 3},
        {"temperature": 2, "top_p": 0.3},
        {"temperature": 2, "top_p": 0},
        {"temperature": 2, "top_k": 40, "top_p": 0.2},
        {"temperature": 2, "min_p": 0.4},
    ]
    draws = [(SamplingParams(max_tokens=1, seed=s, **f), 0, 7) for f in filters for s in range(3)]
    logits = 2 * torch.randn(len(draws), 9000, generator=torch.Generator().manual_seed(0))
    logits[::3] = logits[::3].round()  # ties
    logits[:, 100:200] = -torch.inf
    expected = reference_gumbel.gumbel_max(
        logits, SamplingMetadata.of(draws, 9000, torch.device("cpu"))
    )
    actual = gumbel.gumbel_max(logits.to(device), SamplingMetadata.of(draws, 9000, device))
    assert actual.tolist() == expected.tolist()


def assert_draws_match(device, logits, filters, seeds):
    """Draws from one row of logits with each filter and seed. Returns the reference's tokens."""
    draws = [
        (SamplingParams(max_tokens=1, seed=s, **f), 0, 7) for f in filters for s in range(seeds)
    ]
    vocab, logits = len(logits), logits.repeat(len(draws), 1)
    expected = reference_gumbel.gumbel_max(
        logits, SamplingMetadata.of(draws, vocab, torch.device("cpu"))
    )
    actual = gumbel.gumbel_max(logits.to(device), SamplingMetadata.of(draws, vocab, device))
    assert actual.tolist() == expected.tolist()
    return set(expected.tolist())


# These tokens share two lanes, so the lanes' peaks say little about where top-k ends.
CROWDED = [lane + tile * gumbel._LANES.value for tile in range(3) for lane in (5, 6)]


@pytest.mark.parametrize(
    ("likely", "filters", "kept"),
    [
        ([1.0, 0.9, 0.8, 0.7, 0.6, 0.5], {"top_k": 3}, 3),
        ([1.0, 0.9, 0.9, 0.9, 0.6, 0.5], {"top_k": 2}, 4),
        ([1.0, 0.9, 0.9, 0.9, 0.6, 0.5], {"top_p": 0.3}, 4),
        ([1.0, 1.0, 0.9, 0.9, 0.6, 0.5], {"top_p": 0.01}, 2),
        # Top-p shares out the mass that top-k keeps, whatever min-p drops.
        ([1.0, 0.9, 0.8, 0.7, 0.6, 0.5], {"top_k": 4, "top_p": 0.5}, 2),
        ([1.0, 0.9, 0.8, 0.7, 0.6, 0.5], {"top_p": 0.45, "min_p": 0.8}, 3),
        ([1.0, 0.9], {"top_k": 50}, 2),
    ],
)
def test_filters_keep_these_tokens_and_no_others(device, likely, filters, kept):
    logits = torch.full((CROWDED[-1] + 1,), -torch.inf)
    tokens = CROWDED[::-1][: len(likely)]
    logits[tokens] = torch.tensor(likely)
    drawn = assert_draws_match(device, logits, [{"temperature": 1, **filters}], seeds=12)
    assert drawn == set(tokens[:kept])


@pytest.mark.parametrize("seed", [0, *(pytest.param(s, marks=pytest.mark.slow) for s in (1, 2, 3))])
def test_random_mixtures_of_filters_draw_what_the_reference_draws(device, seed):
    choose = random.Random(seed).choice
    options = {
        "temperature": [0.05, 0.7, 1, 5, 1e35],
        "top_k": [0, 1, 2, 50, 4097, 8500],
        "top_p": [1, 0.999, 0.9, 0.3, 0.01],
        "min_p": [0, 0, 0.02, 0.5, 1],
    }
    logits = (3 * torch.randn(9001)).bfloat16().float()  # A model's logits tie, as these do.
    logits[seed::5] = -torch.inf
    filters = [{name: choose(values) for name, values in options.items()} for _ in range(12)]
    assert_draws_match(device, logits, filters, seeds=1)


@triton.jit
def _write_kth(out, values, size, k, seed):
    tl.store(out, kth_smallest_in_memory(values, size, k, seed, 4096))


@pytest.mark.parametrize(("size", "distinct"), [(1, 1), (7, 3), (9000, 40), (9000, 10**6)])
def test_quickselect_finds_what_a_sort_finds(device, size, distinct):
    values, out = torch.randint(distinct, (size,)).float(), torch.empty(1, device=device)
    for seed, k in enumerate([1, size // 3 + 1, size // 2 + 1, size]):
        _write_kth[(1,)](out, values.to(device, copy=True), size, k, seed - 2, num_warps=16)
        assert out.item() == values.sort().values[k - 1]


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter can count loads")
@pytest.mark.parametrize(
    ("spread", "filters", "passes"),
    [
        (3, {}, 2.01),
        (3, {"top_k": 50}, 2.1),
        (3, {"top_k": 50, "top_p": 0.5}, 2.1),
        (3, {"top_p": 0.9}, 5),  # a check reads a logit and a score, which count as two passes
        (0.1, {"top_p": 0.9}, 5),  # the nucleus is most of the vocabulary
        (0.1, {"top_p": 0}, 4.01),
        (0, {"top_k": 50, "top_p": 0.9}, 5.01),  # every token ties, and is a candidate
        (3, {"top_k": 10000, "top_p": 0.9}, 16),  # more than there are lanes
    ],
)
def test_a_draw_takes_few_passes_over_the_vocabulary(device, spread, filters, passes):
    vocab, seeds = 20000, 3
    with counting_loads() as loads:
        filters = [{"temperature": 1, **filters}]
        assert_draws_match(device, spread * torch.randn(vocab), filters, seeds)
    assert 2 <= sum(loads) / vocab / seeds <= passes


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.5}, {"top_k": 3, "top_p": 0.5}])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_draw_a_real_token(device, bad, filters):
    logits = torch.full((2, 50), bad)
    logits[1, ::2] = torch.randn(25)
    metadata = SamplingMetadata.of(
        [(SamplingParams(max_tokens=1, temperature=1, **filters), 0, 0)] * 2, 50, device
    )
    assert set(gumbel.gumbel_max(logits.to(device), metadata).tolist()) <= set(range(50))


def test_penalties(device):
    logits, counts = 3 * torch.randn(4, 2500), torch.randint(-6, 8, (2, 2500)).clamp(min=0).int()
    logits[:, ::7] = -torch.inf
    given = torch.tensor([3, 1]).int(), counts, torch.tensor([[1.3, 0.5, -0.25], [0.5, 0, 2]])
    actual = logits.to(device, copy=True)
    penalties.penalize(actual, *(tensor.to(device) for tensor in given))
    reference_penalties.penalize(logits, *given)
    assert_close(actual, logits)
