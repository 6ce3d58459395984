"""The calls of kvrelay.v1.Router. proto/kvrelay/v1/router.proto says what each means."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc

from relay_protocol import wire
from relay_protocol.errors import InvalidRequestError, KvRelayError
from relay_protocol.options import MAX_PROMPTS
from relay_protocol.requests import FinishReason, Placement
from relay_protocol.settings import Settings
from relay_protocol.v1 import router_pb2 as pb
from router.checks import REQUEST_ID, patience
from router.drain import drain, scale
from router.generation import Generation, together
from router.intake import Intake
from router.levers import pull_levers
from router.pieces import Order, Piece
from router.rpc import translate
from router.telemetry.records import Stopwatch

Context = grpc.aio.ServicerContext[Any, Any]

_BATCH_TOKENS = 512


class RouterService:
    def __init__(self, intake: Intake, settings: Settings) -> None:
        self._intake = intake
        self._relay = intake.relay
        self._patience = patience(settings)

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        try:
            async with self._statuses(context), asyncio.timeout(self._patience):
                await self._stream(request, context)
        except TimeoutError:
            # Not `abort`: that would wait behind the unread message, keeping the reply alive.
            context.set_code(grpc.StatusCode.DEADLINE_EXCEEDED)
            context.set_details("the stream was not read in time")

    async def GenerateBatch(
        self, request: pb.GenerateBatchRequest, context: Context
    ) -> pb.GenerateBatchResponse:
        watch = _stopwatch(context)
        async with self._statuses(context):
            if len(request.prompts) > MAX_PROMPTS:
                raise InvalidRequestError(f"a batch may have at most {MAX_PROMPTS} prompts")
            timeout = _seconds(request, "timeout_seconds")
            options = translate.options(request.options, max_tokens=_BATCH_TOKENS)
            batch_id = _request_id(request.request_id)
            most = self._intake.max_context()  # no workers fails the call, not each prompt
            ids = [f"{batch_id}/{number}" for number in range(len(request.prompts))]
            outputs: dict[str, pb.Output] = {}
            orders = []
            for request_id, message in zip(ids, request.prompts, strict=True):
                try:
                    prompt = translate.prompt(message, most)
                    orders.append(await self._intake.order(request_id, prompt, options))
                except KvRelayError as error:
                    outputs[request_id] = self._refused(request_id, error)
                await asyncio.sleep(0)
            self._intake.check_reply_size(orders)

            with ExitStack() as running:
                generations = []
                for order in orders:
                    try:
                        generation = self._intake.start(order, _placement(request), watch, timeout)
                        generations.append(running.enter_context(generation))
                    except KvRelayError as error:
                        outputs[order.request.id] = self._refused(order.request.id, error)
                for output in await together(map(self._whole, generations)):
                    outputs[output.request_id] = output
            return pb.GenerateBatchResponse(outputs=[outputs[request_id] for request_id in ids])

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        return pb.AbortResponse(aborted=self._relay.abort(request.request_id))

    async def PreviewRoute(self, request: pb.RouteRequest, context: Context) -> pb.Route:
        async with self._statuses(context):
            order = await self._order(request, _request_id(""))
            route = self._relay.preview(order.request, _placement(request))
            return wire.to_message(route, pb.Route)

    async def ReserveRoute(
        self, request: pb.ReserveRouteRequest, context: Context
    ) -> pb.Reservation:
        async with self._statuses(context):
            ttl = _seconds(request, "ttl_seconds")
            order = await self._order(request, _request_id(""))
            booked = self._relay.reserve(order.request, _placement(request), ttl)
            route = wire.to_message(booked.route, pb.Route)
            return pb.Reservation(id=booked.id, route=route, ttl_seconds=booked.ttl)

    async def ReleaseRoute(
        self, request: pb.ReleaseRouteRequest, context: Context
    ) -> pb.ReleaseRouteResponse:
        return pb.ReleaseRouteResponse(released=self._relay.release(request.reservation))

    async def GetCluster(self, request: pb.GetClusterRequest, context: Context) -> pb.Cluster:
        return wire.to_message(self._relay.cluster(), pb.Cluster)

    async def WatchKvEvents(self, request: pb.WatchKvEventsRequest, context: Context) -> None:
        async with self._statuses(context), aclosing(self._relay.watch_kv_events()) as batches:
            async for batch in batches:
                await context.write(translate.kv_batch(batch))

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        async with self._statuses(context):
            await drain(self._relay, request.worker if request.HasField("worker") else None)
            return pb.DrainResponse()

    async def Scale(self, request: pb.ScaleRequest, context: Context) -> pb.Cluster:
        async with self._statuses(context):
            given = {field.name: count for field, count in request.ListFields()}
            await scale(self._relay, self._relay.core.shaper.wanted._replace(**given))
            return wire.to_message(self._relay.cluster(), pb.Cluster)

    async def SetLevers(self, request: pb.Levers, context: Context) -> pb.Levers:
        async with self._statuses(context):
            changes = {field.name: value for field, value in request.ListFields()}
            return wire.to_message(pull_levers(self._relay, changes), pb.Levers)

    @asynccontextmanager
    async def _statuses(self, context: Context) -> AsyncIterator[None]:
        try:
            self._intake.check_room()
            yield
        except KvRelayError as error:
            # Details travel in a header, and a client drops a call whose headers pass 8 KiB.
            await context.abort(self._count(error), str(error)[:500])

    def _count(self, error: KvRelayError, request_id: str | None = None) -> grpc.StatusCode:
        codes = (code for kind, code in wire.CODES.items() if isinstance(error, kind))
        code = next(codes, grpc.StatusCode.INTERNAL)
        self._relay.observer.refused("grpc", code.name, request_id)
        return code

    def _refused(self, request_id: str, error: KvRelayError) -> pb.Output:
        self._count(error, request_id)
        choices = [pb.Choice(finish_reason=pb.FINISH_REASON_ERROR)]
        return pb.Output(request_id=request_id, choices=choices, usage=pb.Usage(), error=str(error))

    async def _order(
        self, request: pb.GenerateRequest | pb.RouteRequest | pb.ReserveRouteRequest, name: str
    ) -> Order:
        options = translate.options(request.options)
        prompt = translate.prompt(request.prompt, self._intake.max_context())
        return await self._intake.order(name, prompt, options)

    async def _stream(self, request: pb.GenerateRequest, context: Context) -> None:
        watch, timeout = _stopwatch(context), _seconds(request, "timeout_seconds")
        order = await self._order(request, _request_id(request.request_id))
        self._intake.check_reply_size([order])
        with self._intake.start(order, _placement(request), watch, timeout) as generation:
            first = True
            async for pieces in generation:
                last = pieces[-1].finish is not None and generation.ended
                output = await self._output(generation, pieces, first, last)
                with self._intake.holding(output.ByteSize()):
                    await context.write(output)
                first = False

    async def _whole(self, generation: Generation) -> pb.Output:
        pieces: list[Piece] = []
        try:
            async for ready in generation:
                pieces += ready
        except KvRelayError as error:
            pieces += generation.cut_short(FinishReason.ERROR)
            output = await self._output(generation, pieces, True, True)
            output.error = str(error)
            return output
        return await self._output(generation, pieces, True, True)

    async def _output(
        self, generation: Generation, pieces: list[Piece], first: bool, last: bool
    ) -> pb.Output:
        size = len(pieces) + (len(generation.reply.prompt_logprobs) if first else 0)
        work = partial(translate.output, generation, pieces, first=first, last=last)
        return await self._intake.render(size, generation.order.request.sampling, work)


def _request_id(given: str) -> str:
    if given and not REQUEST_ID.fullmatch(given):
        raise InvalidRequestError("request_id must be at most 128 visible ASCII characters")
    return given or f"req-{secrets.token_hex(12)}"


def _stopwatch(context: Context) -> Stopwatch:
    metadata = dict(tuple(context.invocation_metadata() or ()))
    return Stopwatch(time.monotonic(), str(metadata.get("traceparent", "")))


def _placement(request: Any) -> Placement:
    return wire.to_struct(request.placement, Placement)


def _seconds(request: Any, name: str) -> float | None:
    if not request.HasField(name):
        return None
    seconds: float = getattr(request, name)
    if not 0 < seconds < math.inf:
        raise InvalidRequestError(f"{name} must be a positive number", name)
    return seconds
