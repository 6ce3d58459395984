import functools
import gc
import os
import shutil

import pytest

# Torch's and NumPy's idle threads would spin, on cores that the other test process needs. Both
# libraries read these on import, and every process that a test starts inherits them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_addoption(parser):
    parser.addoption("--restarts", type=int, default=2, help="of each role, in the restart test")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imported modules and collected tests stay to the end, so the collector can skip them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(5000)
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each file runs in one process, and so do all the tests that share the real cluster."""
    for item in items:
        shares_cluster = item.path.parent.name == "cluster" and "cluster" in item.fixturenames
        group = "cluster" if shares_cluster else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
        if item.get_closest_marker("slow") and not item.get_closest_marker("timeout"):
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session", autouse=True)
def one_tokenizer_for_every_router():
    """Loading the usual model's tokenizer is most of what starting a router in a test costs."""
    from router.processing import inputs as inputs

    load, load_once = inputs.Tokenizer, functools.cache(inputs.Tokenizer)

    def tokenizer(folder, *arguments):
        is_published = folder.parent.name == "snapshots"  # No test changes such a folder.
        return (load_once if is_published else load)(folder, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inputs, "Tokenizer", tokenizer)
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Random weights with a real tokenizer: it is quick, and every KV entry matters."""
    from tests.model_engine.tiny import write_model
    from tests.support.models import model_path

    folder = tmp_path_factory.mktemp("tiny")
    write_model(folder, vocab_size=49152, max_position_embeddings=2048)
    for file in model_path().glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    from tests.support.thinker import write_thinker

    return write_thinker(tmp_path_factory.mktemp("thinker"))
