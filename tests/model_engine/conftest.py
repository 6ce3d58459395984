import pytest

from model_engine.engine import reference_engine
from model_engine.gumbel import gumbel_max
from tests.model_engine.tiny import write_model

BACKENDS = {"torch": reference_engine}


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Builds an engine from a plan."""
    return BACKENDS[request.param]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model's folder, and that model in transformers."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, write_model(folder)


@pytest.fixture
def pick():
    return gumbel_max
