"""Live paging's attention, in Triton."""

from itertools import pairwise

import pytest
import torch
from msgspec.structs import replace

from model_engine.backends.gpu.attention.backends import TritonAttention
from model_engine.backends.gpu.kernels.attention import attention
from model_engine.layers.kernels import KeyTile
from model_engine.self_check.checker import MismatchError
from model_engine.self_check.paging import check_tiles
from model_engine.spec import SoftmaxSpec
from tests.model_engine.backends.gpu.script import config_on
from tests.model_engine.backends.gpu.stand_ins import compiling
from tests.model_engine.backends.gpu.test_compile import assert_within_shared_memory
from tests.model_engine.models.cases import write_case
from tests.model_engine.tiny import batch_of, row


@pytest.mark.parametrize("start", [180, 199])
def test_tiles_give_the_bits_of_the_deterministic_kernel(device, ordered_dots, start):
    torch.manual_seed(0)
    q, kv = (
        torch.randn(200 - start, 2, 16, device=device),
        torch.randn(25, 1, 2, 8, 16, device=device),
    )
    batch = batch_of([row([0] * 200, start, 200, list(range(25)))], 8, device)
    rule = SoftmaxSpec(0.5), torch.randn(2, device=device), 16, 1, None, True
    running = torch.full((len(q), 2, 18), torch.nan, device=device)
    for first, stop in pairwise([0, 24, 25]):
        table = batch.tables[:, : stop - first]
        tile = KeyTile(table, 8 * first, 8 * stop, running)
        tiled = attention(q, kv[first:stop].clone(), batch, *rule, tile)
    assert torch.equal(tiled, attention(q, kv, batch, *rule))


@pytest.mark.slow
def test_the_self_check_passes_a_latent_and_catches_a_lost_softmax(tmp_path, device, gpu):
    write_case(tmp_path, "deepseek")
    config = config_on(device, tmp_path, block_size=16, kv_cache_dtype="int8")
    config = replace(config, model=replace(config.model, heads=2))
    check_tiles(config, kernel := TritonAttention(config, gpu))

    def forgetful(*arguments):
        arguments[-1].running.zero_()
        return kernel(*arguments)

    with pytest.raises(MismatchError, match="a paged row's output"):
        check_tiles(config, forgetful)


@pytest.mark.slow
def test_it_compiles():
    batch = batch_of([row([0] * 3)], 16)
    kv = torch.empty(1, 8, 2, 16, 128, dtype=torch.bfloat16)
    q, tile = kv.new_empty(3, 32, 128), KeyTile(batch.tables, 0, 16, torch.empty(3, 32, 130))
    with compiling(90) as kernels:
        attention(q, kv, batch, SoftmaxSpec(0.1), None, 256, 132, tile=tile)
    assert list(kernels) == ["_extend"]
    assert_within_shared_memory(kernels, 90)
