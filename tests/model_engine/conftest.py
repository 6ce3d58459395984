from functools import partial

import pytest

from model_engine.backends.cpu.engine import native_engine, reference_engine
from model_engine.backends.cpu.library import NativeLibrary, builds
from model_engine.sampling.gumbel import gumbel_max
from tests.model_engine.tiny import write_model

BUILDS = builds()


@pytest.fixture(params=["avx512", "avx2", "portable"])
def build(request):
    """The file of one build of the C code."""
    assert BUILDS, "the C code is not built"
    return BUILDS.get(request.param) or pytest.skip(f"this CPU cannot run {request.param}")


@pytest.fixture(params=["torch", *BUILDS])
def backend(request):
    """A function that builds an engine from an `EngineConfig`."""
    if request.param == "torch":
        return reference_engine
    return partial(native_engine, build=BUILDS[request.param])


@pytest.fixture
def backends():
    """Every `backend`, for a test whose set-up costs more than its runs."""
    return [reference_engine, *(partial(native_engine, build=file) for file in BUILDS.values())]


@pytest.fixture(params=["torch", *BUILDS])
def pick(request):
    return (
        gumbel_max
        if request.param == "torch"
        else NativeLibrary(BUILDS[request.param], 2).gumbel_max
    )


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model's folder, and that model in transformers."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, write_model(folder)
