"""The gRPC server: the router's service, health, reflection, and the API key."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from relay_protocol.options import MAX_BODY_BYTES
from relay_protocol.settings import Settings
from relay_protocol.v1 import router_pb2, router_pb2_grpc
from router.checks import key_matches
from router.intake import Intake
from router.relay import Relay
from router.rpc.service import Context, RouterService
from router.telemetry.observer import Observer

_ROUTER = router_pb2.DESCRIPTOR.services_by_name["Router"].full_name
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
_HEALTH_POLL = 0.2  # seconds
_Health = health_pb2.HealthCheckResponse


def build_server(intake: Intake, settings: Settings) -> grpc.aio.Server:
    observer = intake.relay.observer
    server = grpc.aio.server(
        interceptors=[] if settings.api_key is None else [_RequireKey(settings.api_key, observer)],
        options=[
            ("grpc.so_reuseport", 0),  # or a second cluster would silently share the port
            ("grpc.max_receive_message_length", MAX_BODY_BYTES),
            # Past its default of 1000, gRPC cancels at random the calls of a burst.
            ("grpc.server.max_pending_requests", 2**20),
            ("grpc.server.max_pending_requests_hard_limit", 2**20),
            # Gateways keep quiet calls alive by pinging, which gRPC would take for abuse.
            ("grpc.http2.min_ping_interval_without_data_ms", 1000),
            ("grpc.keepalive_permit_without_calls", 1),
        ],
    )
    # The stubs' types leave out streams that write to their context, which can be timed out.
    service: Any = RouterService(intake, settings)
    router_pb2_grpc.add_RouterServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(_HealthService(intake.relay), server)
    reflection.enable_server_reflection([_ROUTER, _HEALTH, reflection.SERVICE_NAME], server)
    return server


class _HealthService(health_pb2_grpc.HealthServicer):
    """Asks the relay each time, so that it cannot disagree with /health."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> _Health:
        health = self._health(request.service)
        if health.status == _Health.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return health

    async def List(self, request: object, context: Context) -> None:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "use Check")

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Context) -> None:
        told = None
        while True:
            if (health := self._health(request.service)) != told:
                await context.write(told := health)
            await asyncio.sleep(_HEALTH_POLL)

    def _health(self, service: str) -> _Health:
        if service not in ("", _ROUTER):
            return _Health(status=_Health.SERVICE_UNKNOWN)
        return _Health(status=_Health.SERVING if self._relay.ready else _Health.NOT_SERVING)


class _RequireKey(grpc.aio.ServerInterceptor):
    def __init__(self, api_key: str, observer: Observer) -> None:
        self._api_key = api_key
        self._observer = observer

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        call = handler_call_details
        authorization = str(dict(call.invocation_metadata).get("authorization", ""))
        if call.method.startswith(f"/{_HEALTH}/") or key_matches(authorization, self._api_key):
            return await continuation(call)
        self._observer.refused("grpc", "UNAUTHENTICATED", None)
        return grpc.stream_stream_rpc_method_handler(_deny)


async def _deny(requests: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the API key is missing or wrong")
