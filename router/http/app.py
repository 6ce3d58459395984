"""The HTTP application: its routes, and what guards all of them."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from relay_protocol.errors import KvRelayError, UnavailableError
from relay_protocol.options import MAX_BODY_BYTES
from relay_protocol.settings import Settings
from router.checks import key_matches, patience
from router.http.errors import failure, json_response, refusal
from router.http.openai import OpenAiApi
from router.intake import Intake
from router.relay import Relay

_NEED_NO_KEY = {"/health"}


def build_app(intake: Intake, settings: Settings) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_guard(settings)])
    app.add_routes(OpenAiApi(intake, settings.model_name).routes())
    app.add_routes(_cluster_routes(intake.relay))
    return app


def _cluster_routes(relay: Relay) -> list[web.RouteDef]:
    async def health(request: web.Request) -> web.Response:
        if not relay.ready:
            raise UnavailableError("the cluster has no workers ready to serve")
        return json_response({"status": "ok"})

    async def cluster(request: web.Request) -> web.Response:
        return json_response(relay.cluster())

    return [web.get("/health", health), web.get("/cluster", cluster)]


def _guard(settings: Settings) -> Middleware:
    async def respond(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (
            settings.api_key is not None
            and request.path not in _NEED_NO_KEY
            and not key_matches(request.headers.get("Authorization", ""), settings.api_key)
        ):
            response = refusal(401, "the API key is missing or wrong")
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        try:
            return await handler(request)
        except KvRelayError as error:
            return failure(error)
        except web.HTTPRequestEntityTooLarge:
            return refusal(413, f"the body is larger than {MAX_BODY_BYTES} bytes")
        except web.HTTPClientError as error:
            response = refusal(error.status, f"{error.reason}: {request.method} {request.path!a}")
            if allowed := error.headers.get("Allow"):
                response.headers["Allow"] = allowed
            return response

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.transport is None:
            raise asyncio.CancelledError
        loop = asyncio.get_running_loop()
        hang_up = loop.call_later(patience(settings), request.transport.abort)
        try:
            response = await respond(request, handler)
            await response.prepare(request)
            await response.write_eof()
        except ConnectionError:  # the client left just before aiohttp noticed
            raise asyncio.CancelledError from None
        finally:
            hang_up.cancel()
        return response

    return guard
