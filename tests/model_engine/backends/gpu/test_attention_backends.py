"""The adapters of attention libraries, on the CPU, against stand-ins for those libraries."""

import sys

import pytest
import torch
from msgspec.structs import replace

from model_engine.backends.gpu.attention.backends import attention_backends
from model_engine.backends.gpu.engine import gpu_engine
from model_engine.backends.reference.kernels import TorchAttention
from model_engine.engine import load_engine
from model_engine.self_check.checker import SelfChecker
from model_engine.self_check.kernels import check_attention
from model_engine.spec import SoftmaxSpec
from model_engine.step import RankResources
from relay_protocol.errors import SettingsError
from relay_protocol.settings import WorkerSettings
from tests.model_engine.backends.gpu.library_stand_ins import FlashAttn2, FlashAttn3, FlashInfer
from tests.model_engine.backends.gpu.script import SMALL, overlapped
from tests.model_engine.backends.gpu.stand_ins import HostGpu, interpreting
from tests.model_engine.tiny import batch_of, config_of, load, row, write_model

# For each adapter: its library's stand-in, the flag's value, and a block size that it takes.
ADAPTERS = {
    "flash-attn-3": (FlashAttn3, "flash-attn", 16),
    "flash-attn-2": (FlashAttn2, "flash-attn", 256),
    "flashinfer": (FlashInfer, "flashinfer", 16),
}
PLAIN = SoftmaxSpec(0.125)
each_adapter = pytest.mark.parametrize("name", ADAPTERS)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, head_dim=64)
    return folder


@pytest.fixture(autouse=True)
def _no_library_is_installed(monkeypatch):
    for library, _, _ in ADAPTERS.values():
        monkeypatch.setitem(sys.modules, library.module, None)


@pytest.fixture
def gpu():
    return HostGpu()


@pytest.fixture
def install(monkeypatch, folder, gpu):
    """Install an adapter's library. Returns the library, and a config that asks for it."""

    def install(name, shape=None, **options):
        stand_in, flag, block_size = ADAPTERS[name]
        library = stand_in()
        monkeypatch.setitem(sys.modules, library.module, library)
        if name == "flashinfer":
            gpu.mark = lambda mark=gpu.mark: both(mark(), library.mark())
        defaults = {"attention_backend": flag, "block_size": block_size, "dtype": "float16"}
        config = config_of(folder, **defaults | options)
        return library, replace(config, model=replace(config.model, **shape or {}))

    return install


def both(first, second):
    return lambda: (first(), second())


def pool_of(config, blocks):
    return torch.randn(blocks, *config.block_shape).to(config.device, config.dtype)


def queries_of(config, batch):
    shape = len(batch.tokens), config.model.heads, config.model.head_dim
    return torch.randn(shape).to(config.device, config.dtype)


def assert_right(config, backend, kv, batch, softmax=PLAIN):
    q = queries_of(config, batch)
    expected = TorchAttention()(q.float(), kv.float(), batch, softmax)
    actual = backend(q, kv, batch, softmax).float()
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=2e-3)


def steps(size, device="cpu"):
    """A mixed step, extends alone and decodes alone. Rows end before, at and after a block does."""
    spans = [
        (0, 5),
        (5, size + 3),
        (size + 3, size + 4),
        (size - 1, size),
        (2 * size, 2 * size + 1),
    ]
    tables = [[4, 1], [4, 1], [4, 1], [2], [5, 0, 3]]  # The first three rows are one sequence.
    rows = [row([0] * b, a, b, table) for (a, b), table in zip(spans, tables, strict=True)]
    for some, decodes in [(rows, 3), (rows, 0), (rows[2:], 3), (rows[3:4], 1)]:
        yield batch_of(some, size, device, decodes)


@pytest.mark.parametrize("flag", ["auto", "triton"])
def test_triton_serves_unless_a_library_is_chosen(install, gpu, flag):
    _, config = install("flashinfer", attention_backend=flag)
    assert list(attention_backends(config, gpu)) == ["triton"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "block_size"),
    [("flash-attn-2", 256), *((n, b) for n in ("flash-attn-3", "flashinfer") for b in (1, 5, 64))],
)
def test_a_library_comes_first_and_passes_the_self_check(install, gpu, name, block_size, dtype):
    _, config = install(name, block_size=block_size, dtype=dtype)
    backends = attention_backends(config, gpu)
    assert list(backends) == [name, "triton"]
    check_attention(config, backends[name])


@each_adapter
def test_layers_share_one_plan_and_read_the_pool_in_place(install, gpu, name):
    library, config = install(name)
    backend, pool = attention_backends(config, gpu)[name], pool_of(config, 6)
    for batch in steps(config.block_size):
        first, second = pool.unbind(2)
        assert_right(config, backend, first, batch)
        plans = library.plans
        assert_right(config, backend, second, batch)
        assert library.plans == plans
    assert set().union(*library.storages) == {pool.untyped_storage().data_ptr()}


@each_adapter
def test_layers_with_a_window_or_a_cap_get_a_plan_of_their_own(install, gpu, name):
    _, config = install(name)
    backend, kv = attention_backends(config, gpu)[name], pool_of(config, 6)[:, :, 1]
    for batch in steps(config.block_size):
        for softmax in PLAIN, SoftmaxSpec(0.2, window=3, soft_cap=1.5), PLAIN:
            assert_right(config, backend, kv, batch, softmax)


@each_adapter
def test_a_library_is_refused_for_a_model_with_sinks(install, gpu, tmp_path, name):
    write_model(tmp_path, "gpt_oss", head_dim=64, num_local_experts=4)
    config = replace(install(name)[1], model=config_of(tmp_path).model)
    with pytest.raises(SettingsError, match="cannot serve: this model has attention sinks"):
        attention_backends(config, gpu)


@each_adapter
def test_a_step_reads_nothing_from_the_device(install, gpu, monkeypatch, name):
    """A tensor on the meta device refuses to be read."""
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    config = replace(install(name)[1], device=torch.device("meta"))
    backend, kv = attention_backends(config, gpu)[name], pool_of(config, 6)[:, :, 1]
    for batch in steps(config.block_size, config.device):
        q = queries_of(config, batch)
        assert backend(q, kv, batch, PLAIN).shape == q.shape


@pytest.mark.parametrize("name", ["flash-attn-3", "flash-attn-2"])
def test_a_capturable_backend_takes_lengths_from_the_device_alone(install, gpu, name):
    _, config = install(name)
    backend, kv = attention_backends(config, gpu)[name], pool_of(config, 6)[:, :, 1]
    batch = list(steps(config.block_size))[2]
    q = queries_of(config, batch)
    expected = backend(q, kv, batch, PLAIN)
    batch.lengths[1] = 0  # This row is now padding.
    actual = backend(q, kv, batch._replace(spans=[(0, 0)] * 3, lengths=batch.lengths[:]), PLAIN)
    assert backend.capturable and torch.equal(actual[::2], expected[::2])


def test_flashinfer_never_waits_for_the_step_before(install, gpu):
    library, config = install("flashinfer")
    backend, kv = attention_backends(config, gpu)["flashinfer"], pool_of(config, 6)[:, :, 1]
    planned = [0, 0]
    for _ in range(5):
        assert_right(config, backend, kv, next(steps(config.block_size)))
        assert library.copies_done <= planned[-2]
        planned.append(library.plans)


def test_flashinfers_workspace_fits_a_70b_model_on_an_h100(install, gpu):
    """Its planner asks for more than the 128 MiB that its documentation recommends."""
    library, config = install("flashinfer", {"heads": 64, "kv_heads": 8, "head_dim": 128})
    gpu.processors = 132
    attention_backends(replace(config, device=torch.device("meta")), gpu)
    assert 132 * 2**20 < library.workspace_bytes < 134 * 2**20


@pytest.mark.parametrize(("tokens", "splits"), [(1, 32), (1024, 8), (8448, 1)])
def test_flash_attention_3_splits_keys_within_128_mib(install, gpu, monkeypatch, tokens, splits):
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    library, config = install("flash-attn-3", {"heads": 32, "kv_heads": 8, "head_dim": 128})
    config = replace(config, device=torch.device("meta"))
    batch = batch_of([row([0] * tokens, blocks=[0] * tokens)], 16, config.device)
    q = torch.empty(tokens, 32, 128, dtype=config.dtype, device=config.device)
    attention_backends(config, gpu)["flash-attn-3"](q, pool_of(config, 1)[:, :, 1], batch, PLAIN)
    assert library.num_splits == splits


@pytest.mark.parametrize(
    ("capability", "block_size", "chosen"),
    [((9, 0), 16, "flash-attn-3"), ((9, 0), 256, "flash-attn-2"), ((8, 9), 512, "flash-attn-2")],
)
def test_flash_attn_means_the_version_that_can_serve(install, gpu, capability, block_size, chosen):
    install("flash-attn-2")
    _, config = install("flash-attn-3", block_size=block_size)
    gpu.capability = capability
    assert list(attention_backends(config, gpu)) == [chosen, "triton"]


@pytest.mark.parametrize(
    ("name", "capability", "options", "message"),
    [
        ("flash-attn-3", (9, 0), {"dtype": "float32"}, r"float32 \(use --dtype bfloat16\)"),
        ("flash-attn-3", (9, 0), {"block_size": 128}, r"over 64 tokens \(use --block-size 16\)"),
        ("flash-attn-3", (9, 0), {"shape": {"head_dim": 100}}, "multiple of 8 up to 256, not 100"),
        ("flash-attn-3", (8, 0), {"block_size": 256}, "Hopper GPU; flash-attn-2 is not installed"),
        ("flash-attn-2", (8, 0), {"block_size": 16}, r"not 16 \(use --block-size 256\)"),
        ("flash-attn-2", (9, 0), {"block_size": 16}, r"flash-attn-3 is not installed \(build"),
        ("flash-attn-2", (8, 0), {"shape": {"head_dim": 264}}, "up to 256, not 264"),
        ("flash-attn-2", (7, 5), {}, "8.0 or later, not 7.5"),
        ("flashinfer", (7, 5), {}, "8.0 or later, not 7.5"),
        ("flashinfer", (9, 0), {"dtype": "float32"}, "use --dtype bfloat16"),
        ("flashinfer", (9, 0), {"shape": {"head_dim": 80}}, "64, 128 or 256, not 80"),
        ("flash-attn-3", (9, 0), {"attention_backend": "flashinfer"}, "pip install flashinfer-py"),
    ],
)
def test_a_library_that_cannot_serve_is_refused(install, gpu, name, capability, options, message):
    _, config = install(name, **options)
    gpu.capability = capability
    with pytest.raises(SettingsError, match=f"{message}.* --attention-backend auto"):
        attention_backends(config, gpu)


@pytest.mark.parametrize("source", ["raise OSError('absent_part')", "import absent_part"])
def test_a_broken_install_is_not_called_missing(install, gpu, monkeypatch, tmp_path, source):
    _, config = install("flashinfer")
    (tmp_path / "flashinfer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flashinfer")
    with pytest.raises(SettingsError, match=r"failed to load with .*absent_part.*reinstall"):
        attention_backends(config, gpu)


def test_a_library_of_another_version_is_refused_with_its_error(install, gpu):
    library, config = install("flashinfer")
    library.BatchPrefillWithPagedKVCacheWrapper = lambda workspace, layout: None
    with pytest.raises(SettingsError, match=r"flashinfer did not start \(TypeError.*auto needs no"):
        attention_backends(config, gpu)


@pytest.mark.parametrize("flag", ["triton", "flash-attn", "flashinfer"])
def test_a_cpu_worker_is_refused(folder, flag):
    with pytest.raises(SettingsError, match=f"{flag} needs a GPU.*use --attention-backend auto"):
        load_engine(folder, WorkerSettings(attention_backend=flag), RankResources())


def test_a_gpu_too_old_for_triton_does_not_ignore_the_choice(folder, gpu, monkeypatch):
    gpu.capability = (7, 5)
    monkeypatch.setattr("model_engine.engine.CudaDevice", lambda device: gpu)
    settings = WorkerSettings(attention_backend="flashinfer", dtype="float16")
    with pytest.raises(SettingsError, match=r"not 7\.5"):
        load_engine(folder, settings, RankResources(gpu=0))


@pytest.mark.slow
def test_triton_serves_if_the_library_fails_the_self_check(install, gpu):
    library, config = install("flash-attn-3")
    right = library.flash_attn_with_kvcache
    library.flash_attn_with_kvcache = lambda q, k, v, **options: right(q, v, k, **options)
    checker = SelfChecker(config)
    with interpreting():
        checker.choose("attention", attention_backends(config, gpu), None, check_attention)
    report = checker.report()
    assert report.paths == {"attention": "triton"}
    assert "attention (flash-attn-3) failed the self-check" in report.fallbacks[0]


@each_adapter
@pytest.mark.slow
def test_an_engine_serves_through_the_library(install, gpu, folder, name):
    options = SMALL | {"dtype": "float16", "block_size": 256 if name == "flash-attn-2" else 4}
    _, config = install(name, **options)
    reference = load(folder, **options | {"max_batch_size": 64})
    with interpreting():
        engine = gpu_engine(config, gpu)
        engine.pool.fill_(torch.nan)
        for actual, expected in zip(overlapped(engine), overlapped(reference), strict=True):
            assert actual.tokens == expected.tokens
    torch.testing.assert_close(engine.pool, reference.pool, atol=3e-2, rtol=0, equal_nan=True)
    graphs = "piecewise graphs" if name == "flashinfer" else "full graphs"
    paths = engine.self_check.paths
    assert (paths["attention"], paths["decode steps"]) == (name, graphs)
    assert not engine.self_check.fallbacks
