import shutil

import pytest


def pytest_addoption(parser):
    parser.addoption("--restarts", type=int, default=2, help="of each role, in the restart test")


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
