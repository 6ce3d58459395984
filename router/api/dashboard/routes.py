"""The dashboard's files, and the state that the page polls."""

import asyncio
import time
from importlib import resources
from pathlib import PurePath

from aiohttp import web
from msgspec import structs

from router.api.http.call import CALLER
from router.api.http.errors import json_response
from router.api.levers import usable_proposers
from router.serving.callers import Caller
from router.serving.frontend import Frontend
from router.serving.pools import Pool
from router.telemetry.refusals import Refusal

_CONTENT_TYPES = {".css": "text/css", ".js": "text/javascript"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
_OVERLOAD_STATUSES = {"429", "503", "RESOURCE_EXHAUSTED", "UNAVAILABLE"}
_OVERLOAD_SECONDS = 10
_FAILURE_SECONDS = 60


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


def dashboard_routes(frontend: Frontend) -> list[web.RouteDef]:
    started = time.monotonic()

    async def file(request: web.Request) -> web.Response:
        text, kind = _FILES[request.path]
        return web.Response(text=text, content_type=kind, headers=_HEADERS)

    async def state(request: web.Request) -> web.Response:
        shown = await _state(frontend, request.query.get("model"), request[CALLER])
        response = json_response(shown | {"uptime": time.monotonic() - started})
        response.headers["Cache-Control"] = "no-store"
        return response

    return [web.get("/dashboard/state", state), *(web.get(path, file) for path in _FILES)]


async def _state(frontend: Frontend, model: str | None, caller: Caller) -> dict[str, object]:
    """The page shows one model at a time. Only an admin sees other tenants' requests."""
    pool = frontend.pools.main_pool(model)
    pools, settings = frontend.pools.of_model(pool.name), pool.router.settings
    activity, rollout = await asyncio.gather(frontend.activity(pools), _rollout(frontend, pools))
    now = time.time()
    failures = (each for each in activity.recent if each.finish_reason in ("error", "timeout"))
    overloads = filter(_is_overload, activity.refusals)
    return {
        "now": now,  # the page takes ages from this, since the browser's clock may differ
        "simulated": settings.worker.engine == "simulated",
        "attached": len(settings.model.attached),  # `wanted_decode` leaves these out
        "draining": frontend.is_draining,
        "models": list(dict.fromkeys(each.name for each in frontend.pools)),
        "cluster": frontend.view(pool.name),
        "rollout": rollout,
        "wanted_routers": frontend.settings.routers,
        "overloaded": any(now - each.at < _OVERLOAD_SECONDS for each in overloads),
        "failing": any(now - each.ended_at < _FAILURE_SECONDS for each in failures),
        "proposers": usable_proposers(pool),
        "may_change": caller.tenant.role == "admin",
        "totals": activity.totals,
        "flows": activity.flows,
        "recent": [each for each in activity.recent if caller.may_see(each.tenant)],
        "refusals": [each for each in activity.refusals if caller.may_see(each.tenant)],
    }


async def _rollout(frontend: Frontend, pools: list[Pool]) -> list[dict[str, object]]:
    """Each pool is reported alone, since two workers can share both an id and a revision."""

    async def describe(pool: Pool) -> dict[str, object]:
        view, flows = pool.router.cluster(), (await frontend.activity([pool])).flows
        workers, starting = list(map(pool.own, view.workers)), list(map(pool.own, view.starting))
        own = {"workers": workers, "starting": starting, "flows": flows}
        return structs.asdict(pool.model_view(view)) | own

    return await asyncio.gather(*map(describe, pools)) if len(pools) > 1 else []


def _is_overload(refusal: Refusal) -> bool:
    """A key that meets its own limits gets the same status from a healthy cluster."""
    return refusal.status in _OVERLOAD_STATUSES and not refusal.cause.startswith("this key")
