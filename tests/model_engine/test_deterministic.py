"""Under --deterministic, a token's logits have the same bits however its steps were made up."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from kv_cache.state_table import RowState
from model_engine.backends.cpu import engine as cpu
from model_engine.layers.collective import DistributedCollective
from relay_protocol.errors import SettingsError
from relay_protocol.shard import Shard
from tests.model_engine.models.cases import NATIVE, write_case
from tests.model_engine.tiny import config_of, load, logits_of, random_tokens, row

LENGTHS = 310, 97, 200, 30
OPTIONS = {
    "dtype": ["bfloat16", "bfloat16", "float32"],
    "quantization": [None, None, "int8", "int4", "fp8"],
    "kv_cache_dtype": ["auto", "auto", "int8", "fp8"],
    "block_size": [1, 5, 16, 64],
}


def logits_in_random_steps(engine, rng):
    """Each sequence advances by single tokens, by runs as short as drafts, and by chunks."""
    config = engine.config
    blocks = rng.sample(range(len(engine.pool)), len(engine.pool))
    needs = [-(-length // config.block_size) * config.groups for length in LENGTHS]
    tables = [[blocks.pop() for _ in range(need)] for need in needs]
    prompts = [random_tokens(length, length) for length in LENGTHS]
    done, logits = [0] * len(LENGTHS), [[] for _ in LENGTHS]
    while left := [i for i, length in enumerate(LENGTHS) if done[i] < length]:
        chosen = rng.sample(left, rng.randint(1, len(left)))
        sizes = [min(LENGTHS[i] - done[i], rng.choice([1, 1, 1, 2, 5, 17, 130])) for i in chosen]
        rows = []
        for i, size in zip(chosen, sizes, strict=True):
            state = RowState(i if done[i] else None, [(done[i] + size, i)])
            rows.append(row(prompts[i], done[i], done[i] + size, tables[i], state=state))
            done[i] += size
        for i, part in zip(chosen, logits_of(engine, *rows).split(sizes), strict=True):
            logits[i].append(part)
    return torch.cat([part for parts in logits for part in parts])


def check_seed(folder, build, case, seed):
    rng = random.Random(f"{case} {seed}")
    options = {name: rng.choice(values) for name, values in OPTIONS.items()}
    options |= {"kv_blocks": sum(LENGTHS) // options["block_size"] + 4, "deterministic": True}
    native = partial(cpu.native_engine, build=build)
    first, second = (
        logits_in_random_steps(load(folder, native, threads=threads, **options), rng)
        for threads in (1, 3)
    )
    assert first.std() > 1 and torch.equal(first, second), (seed, options)


@pytest.mark.parametrize("case", ["no grouping", "gpt-oss", "deepseek", "qwen3-next"])
def test_batching_chunking_and_threads_change_no_bit(tmp_path, build, case):
    write_case(tmp_path, case)
    check_seed(tmp_path, build, case, 0)


@pytest.mark.slow
def test_no_family_changes_a_bit_under_any_option(tmp_path, build):
    for case in NATIVE:
        write_case(tmp_path / case, case)
        check_seed(tmp_path / case, build, case, 1)


def test_without_the_flag_a_recurrence_rounds_by_its_chunks(tmp_path):
    write_case(tmp_path, "qwen3.5")
    engine, rng = load(tmp_path, cpu.cpu_engine, dtype="bfloat16"), random.Random(0)
    assert not torch.equal(*(logits_in_random_steps(engine, rng) for _ in range(2)))


def test_ranks_add_in_one_order_wherever_a_number_lies(tmp_path):
    parts = torch.randn(3, 1, 96).expand(3, 500, 96)

    def total(rank):
        collective = DistributedCollective(Shard(rank, 3), str(tmp_path / "store"), None, 20, True)
        return collective.all_reduce(parts[rank].clone())

    with ThreadPoolExecutor(3) as threads:
        for each in threads.map(total, range(3)):
            assert torch.equal(each, parts[0] + parts[1] + parts[2])


def test_other_builds_and_plain_torch_cannot_serve_under_the_flag(llama):
    config = config_of(llama[0], deterministic=True)
    formats = [cpu.native_engine(config, file).format for file in cpu.builds().values()]
    assert re.fullmatch(
        r"portable with torch's \w+ at tensor-parallel size 1", formats[-1].numerics
    )
    assert all("numerics differs" in each.mismatch(formats[-1]) for each in formats[:-1])
    with pytest.raises(SettingsError, match=r"--deterministic needs the C code.*float16"):
        cpu.cpu_engine(config_of(llama[0], deterministic=True, dtype="float16"))
