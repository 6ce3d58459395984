"""Each build of the C code against the torch reference."""

import logging
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from model_engine.backends.cpu import engine as engines
from model_engine.backends.cpu import library
from model_engine.backends.cpu.engine import native_engine
from model_engine.backends.cpu.whole_pass import WholePass
from model_engine.backends.reference.kernels import TORCH_KERNELS
from relay_protocol.errors import SettingsError
from tests.model_engine.models.cases import write_case
from tests.model_engine.shapes import SHAPES, play
from tests.model_engine.tiny import (
    VOCAB,
    config_of,
    generate,
    load,
    logits_of,
    random_tokens,
    row,
    run,
    write_model,
)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """A shape's folder, and what torch computes for it in float32 and in bfloat16."""

    @cache
    def compute(name):
        folder, shape = tmp_path_factory.mktemp("shape"), SHAPES[name]
        # Saved as bfloat16, so that both types run the very same weights.
        write_model(folder, shape.family, **shape.config).bfloat16().save_pretrained(folder)
        exact, rounded = (
            play(folder, engines.reference_engine, shape, dtype=dtype)
            for dtype in ("float32", "bfloat16")
        )
        return folder, exact, rounded

    return compute


@pytest.fixture
def native(build):
    return partial(native_engine, build=build)


@pytest.mark.parametrize("name", SHAPES)
def test_float32_gives_the_reference_logits_and_kv(reference, native, name):
    folder, exact, _ = reference(name)
    actual = play(folder, native, SHAPES[name], dtype="float32")
    assert exact.logits.std() > 1
    torch.testing.assert_close(actual.logits, exact.logits, atol=2e-4, rtol=0)
    # Slots that no row owns are still NaN in both.
    torch.testing.assert_close(actual.pool, exact.pool, atol=2e-4, rtol=0, equal_nan=True)
    torch.testing.assert_close(actual.states, exact.states, atol=2e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize("name", SHAPES)
def test_bfloat16_is_no_further_from_float32_than_torchs_is(reference, native, name):
    folder, exact, rounded = reference(name)
    actual = play(folder, native, SHAPES[name], dtype="bfloat16")
    ours, torchs = ((each.logits - exact.logits).norm(dim=1) for each in (actual, rounded))
    if "num_local_experts" in SHAPES[name].config:  # Rounding changes some tokens' experts.
        assert ours.median() < torchs.median()
    else:
        assert ours.mean() < torchs.mean()
        assert ours.max() < 1.25 * torchs.max()  # so one wrong token cannot hide in the mean
    assert torch.equal(actual.pool.isnan(), exact.pool.isnan())


@pytest.mark.parametrize("name", ["long", "sinks"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_number_of_threads_changes_no_bit(reference, native, dtype, name):
    folder, shape = reference(name)[0], SHAPES[name]
    alone, *threaded = (play(folder, native, shape, dtype=dtype, threads=n) for n in (1, 3, 8))
    assert all(torch.equal(each.logits, alone.logits) for each in threaded)


@pytest.mark.parametrize(
    "bad",
    [
        row([VOCAB]),
        row([-1]),
        row([1], blocks=[96]),
        row([1], blocks=[-1]),
        row([1] * 513, 512),
    ],
)
@pytest.mark.parametrize("whole_pass", [True, False])
def test_a_step_out_of_range_is_refused_before_it_writes(
    llama, native, bad, whole_pass, monkeypatch
):
    monkeypatch.setattr(engines, "suits_whole_pass", lambda _: whole_pass)
    engine = load(llama[0], native)
    with pytest.raises(IndexError):
        run(engine, row([1, 2], blocks=[0]), bad)
    assert engine.pool.isnan().all()
    assert generate(engine, [1, 2], 4) == generate(load(llama[0]), [1, 2], 4)


def test_no_kernel_reads_a_key_that_its_window_has_left_behind(tmp_path, backend):
    model, tokens = write_model(tmp_path, "mistral", sliding_window=33), random_tokens(300)
    engine = load(tmp_path, backend, block_size=1, kv_blocks=300)
    expected, blocks = model(torch.tensor([tokens])).logits[0], list(range(300))
    for start, stop in pairwise([0, 100, 101, 298, 299, 300]):
        engine.pool[: max(0, start - 32)] = torch.nan
        actual = logits_of(engine, row(tokens, start, stop, blocks))
        torch.testing.assert_close(actual, expected[start:stop], atol=2e-4, rtol=0)


def test_the_c_code_serves_with_no_warning(llama, caplog):
    assert isinstance(engines.cpu_engine(config_of(llama[0])).model, WholePass)
    assert not caplog.records


def test_the_builds_on_offer_are_those_that_the_kernel_says_this_cpu_runs():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {"avx512": {"avx512_bf16"}, "avx2": {"avx2", "fma"}, "portable": set()}
    assert list(library.builds()) == [name for name in needs if needs[name] <= flags]


def test_a_variable_rules_out_the_wider_builds(monkeypatch):
    monkeypatch.setenv("KVRELAY_CPU_BUILD", "Portable")
    assert list(library.builds()) == ["portable"]
    monkeypatch.setenv("KVRELAY_CPU_BUILD", "sse")
    with pytest.raises(SettingsError, match="KVRELAY_CPU_BUILD cannot be 'sse'"):
        library.builds()


def assert_torch_serves(config, caplog, reason):
    engine = engines.cpu_engine(config)
    assert engine.model.kernels is TORCH_KERNELS
    (warning,) = caplog.records
    assert warning.levelno == logging.WARNING
    assert reason in warning.getMessage()
    assert len(generate(engine, [1, 2, 3], 2)) == 2


def test_without_the_c_code_torch_serves_and_says_so(llama, caplog, monkeypatch):
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    assert_torch_serves(config_of(llama[0]), caplog, "C compiler")


def test_float16_falls_back_to_torch(llama, caplog):
    assert_torch_serves(config_of(llama[0], dtype="float16"), caplog, "float16")


def test_very_wide_heads_fall_back_to_torch(tmp_path, caplog):
    write_model(tmp_path, head_dim=578)
    assert_torch_serves(config_of(tmp_path), caplog, "head_dim")


def test_states_of_odd_sizes_fall_back_to_torch(tmp_path, caplog):
    write_case(tmp_path, "qwen3.5", linear_value_head_dim=24)
    assert_torch_serves(config_of(tmp_path), caplog, "multiples of 16")
