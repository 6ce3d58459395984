"""Real processes: a vision model whose adapters change while it serves, through two routers."""

import json
import os
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay import Client, InvalidRequestError, NotFoundError, OverloadedError, UnavailableError
from kvrelay.cli.main import main
from kvrelay.client.outputs import joined
from relay_protocol.v1 import router_pb2 as pb
from tests.cluster.rig import REMOTE, rigged, wait_for_start
from tests.model_engine.tiny import write_model
from tests.support.adapters import write_adapter
from tests.support.vision import TinyVlm, chat_with, greedy, picture

pytestmark = pytest.mark.slow

PARTS = picture(), "What is it?"
TEXT_LAYERS = {"target_modules": r".*language_model.*_proj"}
KEYS = """version: 1
keys:
  - {name: one, key: one-key, role: infer, models: first}
  - {name: two, key: two-key, role: infer, models: it}
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="module")
def wanted(root):
    """PEFT's tokens for each adapter."""
    vlm = TinyVlm(root / "model", "gemma3")
    names = {"first": 1, "second": 2}
    models = {
        x: write_adapter(root / x, vlm.model, seed, **TEXT_LAYERS) for x, seed in names.items()
    }
    return {name: greedy(model, vlm.inputs(*PARTS), 300)[0] for name, model in models.items()}


@pytest.fixture(scope="module")
def rig(root, wanted):
    (keys := root / "keys.yaml").write_text(KEYS)
    settings = {"routers": 2, "api_key": "own", "api_keys": str(keys), "served_model_name": "it"}
    settings |= {"lora_modules": f"first={root / 'first'}", "kv_blocks": 64}
    with rigged("cma", model=root / "model", **settings) as running:
        yield running


def answer(rig, model, **options):
    return rig.generate(chat_with(*PARTS), 12, model=model, **options)


def post(rig, path, body=None, **headers):
    headers = {"Authorization": "Bearer own"} | headers
    url = rig.deployment.ready_message().http_url + path
    try:
        response = urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(body).encode(), headers)
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response).get("error", {}).get("message")


def test_a_stream_with_an_image_and_an_adapter_outlives_its_worker(rig, wanted):
    stream = rig.stream(chat_with(*PARTS), 300, model="first", **REMOTE)
    deltas = [next(stream)]
    old = rig.signal("decode-0", signal.SIGKILL)
    output = joined([*deltas, *stream])
    assert output.token_ids == wanted["first"] and output.receipt.migrations == 1
    rig.wait_for_replacement(old)


def test_a_key_may_use_only_the_adapters_that_it_lists(rig):
    with Client(rig.deployment.grpc_address, "one-key") as client:
        assert client.generate("Hello", max_tokens=1).receipt.adapter == "first"
        with pytest.raises(OverloadedError, match="may not use the model 'it'"):
            client.generate("Hello", model="it")
    with Client(rig.deployment.grpc_address, "two-key") as client:
        with pytest.raises(OverloadedError, match="may not use the model 'first'"):
            client.generate("Hello", model="first")
        with pytest.raises(NotFoundError, match=r"ask for 'it'$"):
            client.generate("Hello", model="other")


def test_adapters_are_loaded_replaced_and_unloaded_while_it_serves(rig, root, wanted, capsys):
    new = {"lora_name": "new", "lora_path": str(root / "second")}
    assert post(rig, "/v1/load_lora_adapter", new, Origin="http://page.example")[0] == 403
    assert post(rig, "/v1/load_lora_adapter", new) == (200, None)
    for _ in range(6):  # Each connection may reach either router.
        with Client(rig.deployment.grpc_address, "own", model="new") as client:
            assert client.cluster().models[0].adapters == ["first", "new"]
    before = answer(rig, "new", cache_salt="same")
    assert before.token_ids == wanted["second"][:12]
    assert "an adapter is named 'new'" in post(rig, "/v1/load_lora_adapter", new)[1]

    port = rig.deployment.grpc_address.rpartition(":")[2]
    words = ["load", "new", str(root / "first"), "--replace", "--json", "--grpc-port", port]
    assert main(["adapters", *words, "--api-key", "own"]) == 0
    assert json.loads(capsys.readouterr().out) == {"first": "it", "new": "it"}
    after = answer(rig, "new", cache_salt="same")
    assert (after.token_ids, after.receipt.cached_tokens) == (wanted["first"][:12], 0)
    resume = pb.Resume(revision=before.receipt.revision, choices=[pb.Choice(token_ids=[5])])
    with pytest.raises(UnavailableError, match="its revision is no longer served"):
        list(rig.client._generate(pb.GenerateRequest(model="new", resume=resume)))

    first = next(stream := rig.stream(chat_with(*PARTS), 300, model="new"))
    assert post(rig, "/v1/unload_lora_adapter", {"lora_name": "new"}) == (200, None)
    assert joined([first, *stream]).token_ids == wanted["first"]
    assert post(rig, "/v1/unload_lora_adapter", {"lora_name": "new"})[0] == 404
    with pytest.raises(NotFoundError):
        answer(rig, "new")


def test_every_caller_of_a_burst_of_loads_gets_its_answer(rig, root):
    names = [f"burst-{number}" for number in range(40)]
    with ThreadPoolExecutor(len(names)) as threads:
        list(threads.map(lambda name: rig.client.load_adapter(name, root / "second"), names))
        assert len(rig.client.cluster().models[0].adapters) == 41
        list(threads.map(rig.client.unload_adapter, names))


def test_an_adapter_that_does_not_fit_or_has_a_bad_name_changes_nothing(rig, root, tiny_model):
    write_adapter(root / "foreign", write_model(root / "other", hidden_size=48))
    refusals = [
        ("foreign", root / "foreign", "'foreign' cannot be served: it was made for another model"),
        ("gone", root / "gone", "does not exist"),
        ("it", root / "first", "another model is named 'it'"),
        ("two words", root / "first", "no space"),
    ]
    for name, source, message in refusals:
        with pytest.raises(InvalidRequestError, match=message):
            rig.client.load_adapter(name, source)
    with pytest.raises(InvalidRequestError, match="an adapter is named 'first'"):
        rig.client.add_model(tiny_model, served_model_name="first")
    with pytest.raises(InvalidRequestError, match="the adapter 'first' cannot be served"):
        rig.client.rollout(root / "other")
    assert [model.adapters for model in rig.client.cluster().models] == [["first"]]


def test_clearing_the_caches_reaches_every_worker(rig):
    options = {"cache_salt": "cleared"} | REMOTE
    cold, warm = (answer(rig, "it", **options).receipt for _ in range(2))
    assert warm.cached_tokens and warm.blocks_transferred < cold.blocks_transferred
    rig.settle()
    assert post(rig, "/reset_prefix_cache") == (200, None)
    receipt = answer(rig, "it", **options).receipt
    assert (receipt.cached_tokens, receipt.blocks_transferred) == (0, cold.blocks_transferred)


def test_a_loaded_adapter_outlives_the_controller_and_a_rollout(rig, root, wanted):
    rig.client.load_adapter("kept", root / "second")
    os.kill(rig.client.cluster().controller.pid, signal.SIGKILL)
    wait_for_start(lambda: rig.client.cluster().controller.restarts)
    rig.client.rollout(root / "model")
    assert answer(rig, "kept", **REMOTE).token_ids == wanted["second"][:12]
