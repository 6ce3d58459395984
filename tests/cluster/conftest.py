import contextlib

import pytest

import kvrelay
from tests.support.models import FIXED_POLICIES, MODEL
from tests.support.waiting import wait_until_clean

_running = contextlib.ExitStack()


def _shares_cluster(item):
    return bool(item) and any(
        mark.args == ("cluster",) for mark in item.iter_markers("xdist_group")
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """An idle cluster still uses CPU, so the shared one ends with the last test of its group."""
    try:
        return (yield)
    finally:
        is_grouped = item.config.getoption("loadgroup", False)  # Otherwise its tests are scattered.
        if is_grouped and _shares_cluster(item) and not _shares_cluster(nextitem):
            _running.close()


@pytest.fixture(scope="session")
def cluster():
    """A real cluster, in float32. Every prompt is local, unless it pins `prefill-0`."""
    shared = kvrelay.Cluster(
        MODEL,
        dtype="float32",
        device="cpu",
        kv_blocks=256,
        max_prefill_tokens=64,
        bypass_ratio=2,
        bypass_tokens=100_000,
        **FIXED_POLICIES,
    )
    with _running:
        yield _running.enter_context(shared)


@pytest.fixture
def client(cluster):
    """A gRPC client. Each test must leave the cluster clean."""
    with cluster.client() as connected:
        yield connected
        wait_until_clean(connected.cluster)


@pytest.fixture(params=["local", "remote"])
def path(request):
    return request.param


@pytest.fixture
def pins(path):
    """The options that put a request on `path`."""
    return {"prefill_worker": "prefill-0"} if path == "remote" else {}
