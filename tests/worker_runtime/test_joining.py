"""Real workers at a real router's link."""

import time

import pytest
from msgspec import structs
from safetensors.torch import load_file, save_file

from model_engine.engine import load_engine
from model_engine.step import RankResources
from relay_protocol.errors import SettingsError
from tests.model_engine.tiny import write_model
from tests.support.threaded import ThreadedCluster
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    ("change", "field"),
    [({"dtype": "bfloat16"}, "dtype"), ({"block_size": 8}, "block_size"), ({}, "model_revision")],
)
def test_a_worker_that_differs_is_refused_before_ready(tmp_path, change, field):
    write_model(tmp_path)

    def engine(_, settings):
        return load_engine(tmp_path, settings, RankResources())

    with ThreadedCluster(engine, join=False, dtype="float32", kv_blocks=8) as cluster:
        cluster.start(cluster.make_worker("decode-0", "decode", cluster.settings))
        wait_for(lambda: cluster.view().workers)
        if not change:
            weights = load_file(tmp_path / "model.safetensors")
            weights = {
                name: tensor + name.endswith("model.norm.weight")
                for name, tensor in weights.items()
            }
            save_file(weights, tmp_path / "other")
            (tmp_path / "other").replace(tmp_path / "model.safetensors")
        odd = cluster.make_worker("prefill-0", "prefill", cluster.settings.replace(**change))
        with pytest.raises(SettingsError, match=f"prefill-0 could not join.*{field} differs"):
            odd.serve(cluster.router.link_address)
        assert not cluster.view().ready


def test_a_worker_without_the_cluster_secret_is_refused():
    with ThreadedCluster(join=False) as cluster:
        worker = cluster.make_worker("decode-0", "decode", cluster.settings)
        with pytest.raises(SettingsError, match="wrong cluster secret"):
            worker.serve(lambda: structs.replace(cluster.router.link_address(), secret="guess"))
        assert cluster.view().workers == []


@pytest.mark.parametrize("overlap", [False, True])
def test_a_worker_outlives_a_step_that_raises(overlap):
    with ThreadedCluster(prefill=0, overlap=overlap) as cluster, cluster.client() as client:
        engine = cluster.workers["decode-0"].loop.engine
        launch = engine.launch

        def fail_third_token(step):
            if step.rows[0].start == 4:
                del engine.launch
                raise MemoryError("injected")
            return launch(step)

        engine.launch = fail_third_token
        moved, plain = (client.generate([1, 2, 3], max_tokens=9, seed=1) for _ in range(2))
        assert (moved.token_ids, moved.receipt.reason) == (plain.token_ids, "decode_step_failed")
        cluster.wait_until_clean()


def test_a_worker_whose_device_is_lost_ends_and_its_request_moves():
    class LostDevice:
        def __getattr__(self, name):
            raise RuntimeError("the device is lost")

    with (
        pytest.raises(RuntimeError, match="the device is lost"),
        ThreadedCluster(prefill=0, decode=2) as cluster,
        cluster.client() as client,
    ):
        cluster.workers["decode-0"].loop.engine = LostDevice()
        receipt = client.generate([1, 2, 3], max_tokens=9, decode_worker="decode-0").receipt
    assert (receipt.decode_worker, receipt.migrations) == ("decode-1", 1)


@pytest.mark.parametrize(("step_timeout", "migrations"), [(60, 0), (1, 1)], ids=["long", "hung"])
def test_a_long_step_is_no_death_but_a_hung_one_is(step_timeout, migrations):
    timeouts = {"worker_timeout": 2, "step_timeout": step_timeout}
    with ThreadedCluster(prefill=0, decode=2, **timeouts) as cluster, cluster.client() as client:
        engine = cluster.workers["decode-0"].loop.engine

        def launch_slowly(step):
            del engine.launch
            time.sleep(4)
            return engine.launch(step)

        engine.launch = launch_slowly
        output = client.generate([1, 2, 3], max_tokens=9, decode_worker="decode-0")
        assert (len(output.token_ids), output.receipt.migrations) == (9, migrations)
        wait_for(lambda: all(worker.state == "ready" for worker in cluster.view().workers))
        cluster.wait_until_clean()


def test_a_worker_whose_write_never_ends_gives_up_its_link_and_rejoins_without_the_write():
    with ThreadedCluster(worker_timeout=1, step_timeout=1) as cluster, cluster.client() as client:
        cluster.workers["prefill-0"].plane.agent.poll = lambda handle: False
        output = client.generate([1, 2, 3], max_tokens=9, prefill_worker="prefill-0")
        assert len(output.token_ids) == 9
        wait_for(lambda: cluster.view().workers[0].state == "lost")
        wait_for(lambda: cluster.view().workers[0].state == "ready")
        cluster.wait_until_clean()
