"""The routes for operators: health, the cluster's state, levers, metrics and the dashboard."""

import asyncio
from functools import cache
from importlib import metadata

from aiohttp import web
from msgspec import Struct
from prometheus_client.exposition import choose_encoder

from relay_protocol.errors import InvalidRequestError, UnavailableError
from relay_protocol.settings import Levers
from relay_protocol.views import ClusterView
from router.api.dashboard.routes import dashboard_routes
from router.api.http.decoding import decode_body
from router.api.http.errors import json_response
from router.api.http.routes import Route
from router.api.levers import changed_levers
from router.serving.frontend import Frontend
from router.telemetry.families import MergedFamilies

MAX_LEVERS_BYTES = 4096
_MODEL = ("model",)


class Version(Struct):
    version: str


@cache
def own_version() -> str:
    return metadata.version("kvrelay")


def admin_routes(frontend: Frontend) -> list[Route]:
    scraping = asyncio.Lock()  # so that a burst of scrapes holds one snapshot and one thread

    async def home(request: web.Request) -> web.Response:
        return web.Response(status=302, headers={"Location": "dashboard"})

    async def live(request: web.Request) -> web.Response:
        """An answer shows that the event loop runs. Workers and draining do not change it."""
        return json_response({"status": "ok"})

    async def version(request: web.Request) -> web.Response:
        return json_response(Version(own_version()))

    async def health(request: web.Request) -> web.Response:
        if not frontend.ready:
            frontend.pools.main_pool(None).router.check_open()
            raise UnavailableError("no decode worker is serving: requests wait for a replacement")
        return json_response({"status": "ok"})

    async def cluster(request: web.Request) -> web.Response:
        return json_response(frontend.view(request.query.get("model")))

    async def levers(request: web.Request) -> web.Response:
        # Another site's page cannot send this content type without a CORS preflight.
        if request.content_type != "application/json":
            raise InvalidRequestError("send the levers as application/json")
        try:
            body = await request.clone(client_max_size=MAX_LEVERS_BYTES).read()
        except web.HTTPRequestEntityTooLarge:
            raise _Http413(reason=f"The body is larger than {MAX_LEVERS_BYTES} bytes") from None
        changes = decode_body(body)
        pool = frontend.only_pool(request.query.get("model"))
        await frontend.set_levers(pool, changed := changed_levers(pool, changes))
        return json_response(changed)

    async def metrics(request: web.Request) -> web.Response:
        encode, kind = choose_encoder(request.headers.get("Accept", ""))
        async with scraping:
            body = await asyncio.to_thread(encode, MergedFamilies(await frontend.metrics()))
        return web.Response(body=body, headers={"Content-Type": kind})

    dashboard = dashboard_routes(frontend)
    return [
        Route("GET", "/", home, "Redirect to the dashboard", reply="text/html"),
        Route("GET", "/live", live, "Answer while the router's process is well"),
        Route("GET", "/health", health, "Answer while some model can be served"),
        Route("GET", "/version", version, "Give kvrelay's version", reply=Version),
        Route("GET", "/cluster", cluster, "Show the cluster", query=_MODEL, reply=ClusterView),
        Route(
            "POST",
            "/levers",
            levers,
            "Move levers",
            body=(Levers,),
            is_patch=True,
            query=_MODEL,
            reply=Levers,
        ),
        Route("GET", "/metrics", metrics, "Give Prometheus's metrics", reply="text/plain"),
        *(
            Route(x.method, x.path, x.handler, "Serve the dashboard", reply="*/*")
            for x in dashboard
        ),
    ]


class _Http413(web.HTTPClientError):
    """A 413 with its own message. aiohttp's 413 would be reported with the API's larger limit."""

    status_code = 413
