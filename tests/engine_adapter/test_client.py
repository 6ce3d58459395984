"""What becomes of each way in which a server can answer badly."""

import asyncio

import pytest
from aiohttp import test_utils, web

from engine_adapter.client import EngineClient, KeyRefusedError
from engine_adapter.completions import VllmCompletions
from kvrelay import InvalidRequestError, KvRelayError, UnavailableError
from relay_protocol.requests import SamplingParams

KEY = "the-secret"
TOKEN = 'data: {"choices": [{"token_ids": [1]}]}\n\n'
LAST = 'data: {"choices": [{"token_ids": [0], "finish_reason": "stop"}]}\n\n'


def tokens_from(status, text, headers=None):
    async def answer(request):
        assert request.headers["Authorization"] == f"Bearer {KEY}"
        return web.Response(status=status, text=text, headers=headers)

    async def ask():
        async with (
            test_utils.RawTestServer(answer) as server,
            EngineClient("the engine", str(server.make_url("")), KEY) as client,
        ):
            engine = VllmCompletions(client, "model", [b"a", b"b"])
            chunks = engine.stream(engine.body([1], SamplingParams(max_tokens=2)))
            return [token async for chunk in chunks for token, _ in chunk.tokens]

    return asyncio.run(ask())


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_comments_and_either_line_end_are_read(line_end):
    text = f": ping\n\n{TOKEN}event: message\n{LAST}data: [DONE]\n\n".replace("\n", line_end)
    assert tokens_from(200, text) == [1, 0]


@pytest.mark.parametrize(
    ("status", "text", "kind", "cause"),
    [
        (400, '{"error": {"message": "too long"}}', InvalidRequestError, "answered 400: too long"),
        (401, f'{{"error": "{KEY} is wrong"}}', KeyRefusedError, r"401: \[key\] is wrong"),
        (503, "<html>\nloading\n</html>", UnavailableError, "503: <html> loading </html>"),
        (500, "x" * 10**5, KvRelayError, "500: x{400}$"),
        (200, TOKEN, UnavailableError, "broke off its reply"),
        (200, TOKEN.replace("]}]", '], "finish_reason": "abort"}]'), UnavailableError, "broke off"),
        (200, 'data: {"error": {"code": 400, "message": "no"}}\n', InvalidRequestError, "400: no"),
        (200, "data: {\n", KvRelayError, "malformed answer"),
        (200, LAST.replace("[0]", "[2]"), KvRelayError, "a token that the model does not have"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_error_has_its_kind_and_its_cause_and_never_the_key(status, text, kind, cause):
    with pytest.raises(KvRelayError, match=f"^the engine .*{cause}") as caught:
        tokens_from(status, text)
    assert type(caught.value) is kind and KEY not in str(caught.value)


def test_a_redirect_is_not_followed():
    with pytest.raises(KvRelayError, match="answered 307"):
        tokens_from(307, "", {"Location": "/elsewhere"})


def test_a_server_that_closes_a_used_connection_without_notice_fails_no_call():
    async def answer_once(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
        await reader.read(1)  # It closes just as the next call arrives.
        writer.close()

    async def ask_twice():
        async with await asyncio.start_server(answer_once, "127.0.0.1", 0) as server:
            url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            async with EngineClient("the engine", url, None) as client:
                return [await client.read("/v1/completions", {}) for _ in range(2)]

    assert asyncio.run(ask_twice()) == [b"ok", b"ok"]
