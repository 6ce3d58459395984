"""The routes that show the cluster: health, state, levers, metrics and the dashboard."""

import time
from collections import Counter
from importlib import resources

from aiohttp import web
from prometheus_client.exposition import choose_encoder

from relay_protocol.errors import InvalidRequestError, UnavailableError
from router.http import bodies
from router.http.errors import json_response
from router.levers import pull_levers
from router.relay import Relay

_PAGE_FILES = {
    "/dashboard": ("index.html", "text/html"),
    "/dashboard/style.css": ("style.css", "text/css"),
    "/dashboard/main.js": ("main.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
NEED_NO_KEY = {"/", "/health", *_PAGE_FILES}  # the page holds no data, and asks for the key


def inspection_routes(relay: Relay) -> list[web.RouteDef]:
    async def home(request: web.Request) -> web.Response:
        return web.Response(status=302, headers={"Location": "dashboard"})

    async def health(request: web.Request) -> web.Response:
        relay.core.check_open()
        if not relay.ready:
            raise UnavailableError("no decode worker is serving: requests wait for a replacement")
        return json_response({"status": "ok"})

    async def cluster(request: web.Request) -> web.Response:
        return json_response(relay.cluster())

    async def levers(request: web.Request) -> web.Response:
        # Another site's page cannot send this type without asking first, and is never let to.
        if request.content_type != "application/json":
            raise InvalidRequestError("send the levers as application/json")
        return json_response(pull_levers(relay, bodies.decode(await request.read())))

    async def metrics(request: web.Request) -> web.Response:
        encode, kind = choose_encoder(request.headers.get("Accept", ""))
        body = encode(relay.observer.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": kind})

    async def page(request: web.Request) -> web.Response:
        name, kind = _PAGE_FILES[request.path]
        text = (resources.files("router.http") / "dashboard" / name).read_text("utf-8")
        return web.Response(text=text, content_type=kind, headers=_PAGE_HEADERS)

    async def state(request: web.Request) -> web.Response:
        return json_response(_dashboard_state(relay))

    return [
        web.get("/", home),
        web.get("/health", health),
        web.get("/cluster", cluster),
        web.post("/levers", levers),
        web.get("/metrics", metrics),
        web.get("/dashboard/state", state),
        *(web.get(path, page) for path in _PAGE_FILES),
    ]


def _dashboard_state(relay: Relay) -> dict[str, object]:
    recent = list(reversed(relay.observer.recent))
    receipts = (each.receipt for group in (recent, relay.core.flights.values()) for each in group)
    flows = Counter((receipt.prefill_worker, receipt.decode_worker) for receipt in receipts)
    return {
        "time": time.monotonic(),
        "simulated": relay.core.settings.engine == "simulated",
        "cluster": relay.cluster(),
        "totals": dict(relay.observer.totals),
        "flows": [(*workers, count) for workers, count in flows.items()],
        "recent": recent,
    }
