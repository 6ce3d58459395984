"""An HTTP client for one engine, which turns every way that a call can fail into one of our errors.

`InvalidRequestError` means that the engine refused the request itself, and `UnavailableError` that
the engine could not be reached.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import aiohttp
import msgspec

from relay_protocol.errors import (
    InvalidRequestError,
    KvRelayError,
    NotFoundError,
    SettingsError,
    UnavailableError,
)

T = TypeVar("T")


class KeyRefusedError(SettingsError):
    """The engine wants an API key, or another one."""


_ERRORS: dict[int, type[KvRelayError]] = {
    **dict.fromkeys((400, 413, 422), InvalidRequestError),
    **dict.fromkeys((401, 403), KeyRefusedError),
    **dict.fromkeys((404, 405), NotFoundError),
    **dict.fromkeys((502, 503, 504), UnavailableError),
}
_MAX_EVENT_BYTES = 2**26  # vLLM's first event repeats the whole prompt.
_MAX_QUOTED = 400  # characters of an engine's error


class EngineClient:
    def __init__(
        self, name: str, url: str, api_key: str | None, keep_alive_s: float | None = None
    ) -> None:
        """`name` is how errors refer to the engine.

        Without `keep_alive_s`, each call has a connection of its own. A server may close a used one
        without notice, as llama.cpp does after every stream, and the next call on it would fail.
        """
        self.name, self._url, self._api_key = name, url, api_key
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._session = aiohttp.ClientSession(
            headers=headers | {"Content-Type": "application/json"},
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=keep_alive_s, force_close=not keep_alive_s
            ),
            timeout=aiohttp.ClientTimeout(),  # The adapter decides when an engine has hung.
            read_bufsize=_MAX_EVENT_BYTES // 2,  # aiohttp allows a line twice this long.
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def read(self, path: str, body: object = None) -> bytes:
        """GET the path, or POST to it if there is a body."""
        async with self._open(path, body) as response:
            return await response.read()

    async def call(self, path: str, kind: type[T], body: object = None) -> T:
        return self._decode(await self.read(path, body), kind, path)

    async def stream(self, path: str, kind: type[T], body: object) -> AsyncGenerator[T, None]:
        """Yield server-sent events. Closing the generator makes the engine drop the request."""
        async with self._open(path, body) as response:
            async for line in response.content:
                field, _, data = line.partition(b":")
                if field == b"data" and (data := data.strip()) != b"[DONE]":
                    yield self._decode(data, kind, path)

    def error(self, status: int | None, detail: object) -> KvRelayError:
        """`detail` is a reply's `error` field, or its text. An error in a stream has no status."""
        code = None
        if isinstance(detail, dict):
            code, detail = detail.get("code"), detail.get("message", detail)
        status = status or (code if isinstance(code, int) else 500)
        kind = _ERRORS.get(status, KvRelayError)
        return kind(f"{self.name} answered {status}: {self._quoted(detail)}")

    @asynccontextmanager
    async def _open(self, path: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            call = self._session.request(method, self._url + path, data=data, allow_redirects=False)
            async with call as response:
                if response.status != 200:
                    raise self.error(response.status, _error_detail(await response.read()))
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            cause = self._quoted(str(error) or type(error).__name__)
            raise UnavailableError(f"{self.name} cannot be reached: {cause}") from None

    def _decode(self, data: bytes, kind: type[T], path: str) -> T:
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise KvRelayError(f"{self.name} gave a malformed answer to {path}: {error}") from None

    def _quoted(self, detail: object) -> str:
        """Some servers repeat the key in their errors, and errors go to logs and to callers."""
        text = str(detail).replace(self._api_key, "[key]") if self._api_key else str(detail)
        return " ".join(text.split())[:_MAX_QUOTED]


def _error_detail(body: bytes) -> object:
    try:
        reply = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return body.decode(errors="replace")
    return reply.get("error", reply)
