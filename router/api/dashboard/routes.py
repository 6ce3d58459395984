"""The dashboard's files, and the state that the page polls."""

import time
from collections import Counter
from importlib import resources
from itertools import islice
from pathlib import PurePath

from aiohttp import web

from router.api.http.errors import json_response
from router.api.levers import usable_proposers
from router.async_router import AsyncRouter

_RUNNING_SAMPLE = 200  # requests, so that a poll costs the same however many are running
_CONTENT_TYPES = {".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def _read_files() -> dict[str, tuple[str, str]]:
    """Return the text and the content type that each path serves."""
    folder = resources.files("router.api.dashboard") / "static"
    page = (folder / "index.html").read_text("utf-8")
    # The page's links are relative, so that it works behind a proxy's path prefix.
    files = {
        "/dashboard": (page, "text/html"),
        "/dashboard/": (page.replace('="dashboard/', '="'), "text/html"),
    }
    for file in folder.iterdir():
        if kind := _CONTENT_TYPES.get(PurePath(file.name).suffix):
            files[f"/dashboard/{file.name}"] = file.read_text("utf-8"), kind
    return files


_FILES = _read_files()
PAGE_PATHS = frozenset(_FILES)


def dashboard_routes(router: AsyncRouter) -> list[web.RouteDef]:
    started = time.monotonic()

    async def file(request: web.Request) -> web.Response:
        text, kind = _FILES[request.path]
        return web.Response(text=text, content_type=kind, headers=_HEADERS)

    async def state(request: web.Request) -> web.Response:
        response = json_response(_state(router, started))
        response.headers["Cache-Control"] = "no-store"
        return response

    return [web.get("/dashboard/state", state), *(web.get(path, file) for path in _FILES)]


def _state(router: AsyncRouter, started: float) -> dict[str, object]:
    telemetry = router.telemetry
    recent = list(reversed(telemetry.recent))
    running = islice(reversed(router.requests.values()), _RUNNING_SAMPLE)
    receipts = [request.receipt for request in running] + [record.receipt for record in recent]
    flows = Counter((receipt.prefill_worker, receipt.decode_worker) for receipt in receipts)
    return {
        "time": time.monotonic(),
        "started": started,  # on the same clock; it changes when the router is replaced
        "now": time.time(),  # the page takes ages from this, since the browser's clock may differ
        "simulated": router.settings.worker.engine == "simulated",
        "attached": len(router.settings.model.attached),  # `wanted_decode` leaves these out
        "draining": router.is_draining,
        "cluster": router.cluster(),
        "proposers": usable_proposers(router.settings),
        "totals": dict(telemetry.totals),
        "flows": [(*workers, count) for workers, count in flows.items()],
        "recent": recent,
        "refusals": list(reversed(telemetry.refusals)),
    }
