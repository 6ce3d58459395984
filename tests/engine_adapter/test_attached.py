"""A real cluster in front of two real llama.cpp servers."""

import contextlib
import json
import shutil
import signal

import jsonschema
import openai
import pytest

import kvrelay
from engine_adapter.urls import API_KEY_VARIABLE
from kvrelay import InvalidRequestError, SettingsError
from kvrelay.client.outputs import joined
from tests.cluster.serve_process import FREE_PORTS, serving
from tests.engine_adapter.llama_server import LlamaServer, needs_llama_server, write_gguf
from tests.support import reference
from tests.support.models import MODEL, model_path
from tests.support.reference import greedy, prompt
from tests.support.waiting import wait_for, wait_until_clean

pytestmark = [pytest.mark.slow, needs_llama_server]

KEY = "key-of-the-servers"
PET = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 10}, "legs": {"enum": [2, 4]}},
    "required": ["name", "legs"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model = write_gguf(tmp_path_factory.mktemp("gguf") / "model.gguf")
    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setenv(API_KEY_VARIABLE, KEY)
        yield [stack.enter_context(contextlib.closing(LlamaServer(model, KEY))) for _ in range(2)]
    model.unlink()


@pytest.fixture(scope="module")
def cluster(servers):
    """The loose target keeps a server that other tests happen to slow from being avoided."""
    urls = [f"{each.url}/v1" for each in servers]
    with kvrelay.Cluster(MODEL, attach=urls, itl_target=10_000) as running:
        yield running


@pytest.fixture
def client(cluster):
    with cluster.client() as connected:
        yield connected
        wait_for(lambda: states(connected) == ["ready", "ready"], lambda: states(connected), 120)
        wait_until_clean(connected.cluster)


def states(client):
    return [worker.state for worker in client.cluster().workers]


def test_the_servers_are_the_only_workers_and_keep_their_own_limits(client):
    view = client.cluster()
    assert [(w.id, w.role) for w in view.workers] == [(f"attached-{i}", "decode") for i in (0, 1)]
    assert {worker.capabilities.engine for worker in view.workers} == {"llama.cpp"}
    assert (view.max_context, view.workers[0].blocks.total) == (512, 64)
    with pytest.raises(InvalidRequestError, match="only attached servers"):
        client.scale(decode=3)


def test_greedy_tokens_are_those_of_transformers(client):
    output = client.generate(prompt(30), max_tokens=10, temperature=0)
    assert (output.token_ids, output.finish_reason) == (greedy(prompt(30), 10), "max_tokens")


def test_a_chat_ends_at_its_end_token_and_keeps_split_characters(client):
    def chat(text):
        return client.generate([{"role": "user", "content": text}], max_tokens=40, temperature=0)

    output = chat("What is the capital of France?")
    assert (output.text, output.finish_reason) == ("The capital of France is Paris.", "eos")
    tokens = reference._tokenizer().encode("日本語" * 6)
    output = client.generate(tokens, max_tokens=len(tokens) // 3, temperature=0)
    assert output.token_ids == greedy(tokens, len(tokens) // 3)
    assert not output.text.isascii() and len(output.text) < len(output.token_ids)


@pytest.mark.parametrize(("holder", "topic"), [("attached-0", 1), ("attached-1", 2)])
def test_a_repeated_prompt_goes_where_it_was_routed_before(client, holder, topic):
    tokens = prompt(150, topic)
    assert client.generate(tokens, max_tokens=2, decode_worker=holder).receipt.cached_tokens < 16
    receipt = client.generate(tokens, max_tokens=2).receipt
    assert (receipt.decode_worker, receipt.cached_tokens) == (holder, 149)


def test_a_schema_is_enforced_although_the_server_is_not_given_it(cluster, client):
    with openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="none") as api:
        reply = api.chat.completions.create(
            model=MODEL,
            messages=[{"role": "user", "content": "Invent a pet."}],
            response_format={"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}},
            temperature=0,
            n=2,
        )
    assert len(reply.choices) == 2
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), PET)


@pytest.mark.parametrize("option", [{"logprobs": 0}, {"min_tokens": 2}, {"cache_salt": "a"}])
def test_what_the_server_cannot_do_gets_a_400_that_names_both(cluster, client, option):
    with (
        openai.OpenAI(base_url=f"{cluster.http_url}/v1", api_key="none") as api,
        pytest.raises(openai.BadRequestError, match=rf"{min(option)} is not .* by llama\.cpp"),
    ):
        api.completions.create(model=MODEL, prompt="Hello", extra_body=option)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_server_that_goes_away_is_routed_around_and_taken_back(servers, client, number):
    tokens, wanted = prompt(20, 3), greedy(prompt(20, 3), 60)
    stream = client.stream(tokens, max_tokens=60, temperature=0, decode_worker="attached-0")
    first = next(stream)
    servers[0].process.send_signal(number)
    output = joined([first, *stream])
    assert output.token_ids == wanted
    assert (output.receipt.decode_worker, output.receipt.migrations) == ("attached-1", 1)
    assert states(client) == ["lost", "ready"] and client.cluster().ready
    assert client.generate(tokens, max_tokens=1).receipt.decode_worker == "attached-1"
    servers[0].kill()
    servers[0].start()
    wait_for(lambda: states(client) == ["ready", "ready"], "the server to be taken back", 120)
    back = client.generate(tokens, max_tokens=4, temperature=0, decode_worker="attached-0")
    assert back.token_ids == wanted[:4]


def test_servers_can_serve_beside_kvrelays_own_workers_and_their_key_is_not_logged(
    servers, tmp_path
):
    flags = f"--attach {servers[0].url} --prefill 1 --decode 1 --dtype float32 --log-level debug"
    with serving(tmp_path, *FREE_PORTS, *flags.split()) as serve:
        serve.wait_to_print("Ctrl-C stops it")
        with kvrelay.Client(f"127.0.0.1:{serve.port}") as client:
            for pins, path in [
                ({"decode_worker": "attached-0", "prefill_worker": "prefill-0"}, "local"),
                ({"prefill_worker": "prefill-0"}, "remote"),
            ]:
                output = client.generate(prompt(40, 4), max_tokens=6, temperature=0, **pins)
                assert (output.token_ids, output.receipt.path) == (greedy(prompt(40, 4), 6), path)
            view = client.scale(prefill=0, decode=2)
            assert {w.id for w in view.workers} == {"decode-0", "decode-1", "attached-0"}
        status = serve.run("status").stdout + serve.run("status", "--json").stdout
    assert "attached-0: llama.cpp" in status and "waiting to have" not in status
    assert KEY not in status + serve.printed


def test_a_wrong_key_is_named_by_its_variable(servers, monkeypatch):
    monkeypatch.setenv(f"{API_KEY_VARIABLE}_0", "not-the-key")
    with (
        pytest.raises(SettingsError, match=f"answered 401.*{API_KEY_VARIABLE}"),
        kvrelay.Cluster(MODEL, attach=servers[0].url),
    ):
        pass


def test_a_server_with_another_tokenizer_is_refused(servers, tmp_path):
    for file in model_path().glob("*.json"):
        shutil.copy(file, tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["Ġthese"], ids["Ġthose"] = ids["Ġthose"], ids["Ġthese"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with (
        pytest.raises(SettingsError, match="whose tokenizer is not that of"),
        kvrelay.Cluster(tmp_path, attach=servers[0].url),
    ):
        pass
