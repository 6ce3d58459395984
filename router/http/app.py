"""The HTTP application: its routes, and what guards all of them."""

import asyncio
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from relay_protocol.errors import KvRelayError
from relay_protocol.options import MAX_BODY_BYTES
from relay_protocol.settings import Settings
from router.checks import REQUEST_ID, key_matches, patience
from router.http.errors import failure, refusal
from router.http.inspection import NEED_NO_KEY, inspection_routes
from router.http.openai import CALL, OpenAiApi
from router.intake import Intake


def build_app(intake: Intake, settings: Settings) -> web.Application:
    guard = _guard(settings, intake)
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[guard])
    app.add_routes(OpenAiApi(intake, settings.model_name).routes())
    app.add_routes(inspection_routes(intake.relay))
    return app


def _name(given: str) -> str:
    """A gateway's own id can be searched for, but retries repeat it, so it cannot stand alone."""
    return (
        f"{given}-{secrets.token_hex(4)}" if REQUEST_ID.fullmatch(given) else secrets.token_hex(12)
    )


def _guard(settings: Settings, intake: Intake) -> Middleware:
    async def respond(request: web.Request, handler: Handler) -> web.StreamResponse:
        if (
            settings.api_key is not None
            and request.path not in NEED_NO_KEY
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
        call = request[CALL] = _name(request.headers.get("X-Request-Id", ""))
        try:
            response = await respond(request, handler)
            if response.status >= 400 and request.path != "/health":
                response.headers["X-Request-Id"] = call
                intake.relay.observer.refused("http", str(response.status), call)
            with intake.holding(response.content_length or 0):
                await response.prepare(request)
                await response.write_eof()
        except ConnectionError:  # the client left just before aiohttp noticed
            raise asyncio.CancelledError from None
        finally:
            hang_up.cancel()
        return response

    return guard
