"""Ranks on one machine map one copy of the weights, and use each other's idle cores."""

import gc
import os
import secrets
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch

from model_engine.backends.cpu import sharing
from model_engine.backends.cpu.engine import cpu_engine
from model_engine.backends.cpu.kernels import native_kernels
from model_engine.backends.cpu.library import NativeLibrary, builds
from model_engine.backends.cpu.sharing import SharedWeightStore, claim_rank_row
from model_engine.config import EngineConfig
from model_engine.loader.weights import LinearWeights
from model_engine.step import RankResources
from relay_protocol.settings import WorkerSettings
from tests.model_engine.tiny import generate, load
from tests.support.models import model_path
from tests.support.waiting import wait_for


@pytest.fixture
def name():
    return secrets.token_hex(8)


def shared_files(name):
    """The bytes in each memory file with this name that this process has open."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if name in str(link.readlink()):
                sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return list(sizes.values())


def kept(name, *tensors):
    with closing(SharedWeightStore(name)) as store:
        return [store.keep(each) for each in tensors]


def test_equal_tensors_are_one_and_a_different_one_is_kept_apart(name):
    a, b, c = torch.randn(3, 5, 7).mT
    first, second = kept(name, a, b, c), kept(name, a, 2 * b, c)
    assert torch.equal(torch.stack(first + second), torch.stack([a, b, c, a, 2 * b, c]))
    for each in first:
        each.zero_()
    assert [bool(each.any()) for each in second] == [False, True, False]


def test_a_copy_that_a_crash_left_unfinished_is_written_again(name):
    with closing(SharedWeightStore(name)) as crashed:
        half_written = crashed._take(64 + 400)
        half_written[64:200] = 7
        assert kept(name, torch.ones(100))[0].eq(1).all()


def test_a_damaged_copy_is_not_taken(name):
    [damaged] = kept(name, torch.ones(100))
    damaged[70] = 2
    assert kept(name, torch.ones(100))[0].eq(1).all()


def test_a_frozen_holder_of_the_lock_costs_one_wait_and_a_private_copy(name, monkeypatch, caplog):
    monkeypatch.setattr(sharing, "_LOCK_SECONDS", 0.5)
    with os.fdopen(file := sharing.open_shared(name)), sharing._locked(file):
        assert [each.tolist() for each in kept(name, *torch.eye(2))] == [[1, 0], [0, 1]]
    assert caplog.text.count("cannot share weights") == 1


def test_where_memory_files_are_forbidden_a_worker_serves_alone(llama, name, monkeypatch, caplog):
    monkeypatch.setattr(os, "memfd_create", Mock(side_effect=PermissionError()))
    resources, settings = RankResources(cluster=name, max_threads=2), WorkerSettings(kv_blocks=96)
    engine = cpu_engine(EngineConfig.of(llama[0], settings, resources))
    assert generate(engine, [1, 2, 3], 8) == generate(load(llama[0]), [1, 2, 3], 8)
    assert "cannot share weights" in caplog.text and "cannot share cores" in caplog.text


def test_the_file_outlives_its_maker_and_ends_with_its_last_user(name):
    first, second = kept(name, torch.ones(9)), kept(name, torch.ones(9))
    del first
    kept(name, torch.ones(9))[0].zero_()
    assert not second[0].any()
    del second
    gc.collect()
    assert not shared_files(name)


def test_a_second_engine_adds_nothing_to_the_file_and_gives_the_same_tokens(llama, name):
    def start(**options):
        settings = WorkerSettings(dtype="float32", kv_blocks=96, **options)
        return cpu_engine(EngineConfig.of(llama[0], settings, RankResources(cluster=name)))

    first = start()
    [size] = shared_files(name)
    second = start()
    assert shared_files(name) == [size] and size > (llama[0] / "model.safetensors").stat().st_size
    expected = generate(load(llama[0]), [1, 2, 3], 8)
    assert generate(first, [1, 2, 3], 8) == generate(second, [1, 2, 3], 8) == expected
    other = start(quantization="int8")
    assert len(shared_files(name)) == 2 and other.format != first.format


@pytest.mark.slow
def test_loading_a_trained_model_again_adds_under_a_tenth_of_its_weights(name):
    def private_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    settings = WorkerSettings(quantization="int4", kv_blocks=1)
    config = EngineConfig.of(model_path(), settings, RankResources(cluster=name))
    engines = [cpu_engine(config)]
    before, [size] = private_bytes(), shared_files(name)
    engines.append(cpu_engine(config))
    assert shared_files(name) == [size] and private_bytes() - before < size / 10


def test_a_dead_ranks_row_goes_to_the_next_rank(name):
    claim = claim_rank_row.__wrapped__
    rows = [claim(name, 2), claim(name, 3)]
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        wait_for(lambda: not sharing._is_running(ended.pid))
        rows[0].table["pid"][0] = ended.pid
        rows.append(claim(name, 4))
    assert [each.own for each in rows] == [0, 1, 0]
    assert rows[1].table["cores"][:3].tolist() == [4, 3, 0]


def test_a_rank_uses_its_neighbours_core_only_while_that_is_idle(name):
    def threads():
        return {each.id for each in psutil.Process().threads()}

    def nanoseconds_run():
        return int(Path(f"/proc/{os.getpid()}/task/{helper}/schedstat").read_text().split()[0])

    own, neighbour = (claim_rank_row.__wrapped__(name, 1) for _ in range(2))
    before, library = threads(), NativeLibrary(next(iter(builds().values())), 2)
    [helper] = threads() - before
    library.join_neighbours(own)
    linear = native_kernels(library, torch.float32).linear(LinearWeights(torch.randn(512, 512)))
    expected = linear(x := torch.randn(256, 512))

    def helper_runs():
        before = nanoseconds_run()
        assert all(torch.equal(linear(x), expected) for _ in range(10))
        return nanoseconds_run() > before

    for busy_until in time.monotonic_ns() + 10**12, 0, time.monotonic_ns() + 10**12:
        neighbour.table["busy_until"][neighbour.own] = busy_until
        wait_for(lambda: all(helper_runs() != bool(busy_until) for _ in range(3)))  # noqa: B023
        library.take_core_multiple()
        linear(x)
        assert library.take_core_multiple() == (1 if busy_until else 2)
    began = time.monotonic_ns()
    linear(x)
    assert began < own.table["busy_until"][own.own] < time.monotonic_ns() + 10**7
