"""kvrelay.v1.Router's calls for operators."""

from relay_protocol import wire
from relay_protocol.errors import InvalidRequestError
from relay_protocol.v1 import router_pb2 as pb
from router.api.grpc import translate
from router.api.grpc.call import RpcCall
from router.api.http.decoding import decode_body
from router.api.levers import changed_levers
from router.processing.checks import check_size
from router.serving.frontend import Frontend, StartOperation

_MAX_SETTINGS_BYTES = 2**16


class AdminService:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    async def GetCluster(self, request: pb.GetClusterRequest, call: RpcCall) -> pb.Cluster:
        return wire.to_message(self._frontend.view(request.model), pb.Cluster)

    async def WatchKvEvents(self, request: pb.WatchKvEventsRequest, call: RpcCall) -> None:
        router = self._frontend.pools.main_pool(request.model).router
        with router.watch_kv_events(call.account) as batches:
            async for batch in batches:
                await router.reply_slicer.maybe_yield()
                await call.write([translate.kv_batch(batch).SerializeToString()])

    async def Drain(self, request: pb.DrainRequest, call: RpcCall) -> pb.DrainResponse:
        if request.HasField("worker"):
            await self._frontend.drain_worker(request.model, request.worker)
        elif request.model:
            raise InvalidRequestError("name one of the model's workers, or remove the model")
        else:
            await self._frontend.drain(request.now)
        return pb.DrainResponse()

    async def Scale(self, request: pb.ScaleRequest, call: RpcCall) -> pb.Cluster:
        given = {field.name: value for field, value in request.ListFields()}
        await self._frontend.scale(given.pop("model", None), **given)
        return wire.to_message(self._frontend.view(request.model), pb.Cluster)

    async def SetLevers(self, request: pb.Levers, call: RpcCall) -> pb.Levers:
        changes = {field.name: value for field, value in request.ListFields()}
        changes.pop("model", None)
        if not changes:
            settings = self._frontend.pools.main_pool(request.model).router.settings
            return wire.to_message(settings.levers, pb.Levers)
        call.caller.require("admin")
        pool = self._frontend.only_pool(request.model)
        levers = changed_levers(pool, changes)
        await self._frontend.set_levers(pool, levers)
        return wire.to_message(levers, pb.Levers)

    async def AddModel(self, request: pb.AddModelRequest, call: RpcCall) -> None:
        check_size(request.ByteSize(), _MAX_SETTINGS_BYTES, "settings")
        settings = decode_body(request.settings.encode())
        await self._operate(lambda api, id: api.add_model(id, settings), call)

    async def RemoveModel(self, request: pb.RemoveModelRequest, call: RpcCall) -> None:
        if not request.model:
            raise InvalidRequestError("name the model to remove", "model")
        name = self._frontend.pools.main_pool(request.model).name
        await self._operate(lambda api, id: api.remove_model(id, name), call)

    async def Rollout(self, request: pb.RolloutRequest, call: RpcCall) -> None:
        name = self._frontend.only_pool(request.model).name
        revision = request.revision if request.HasField("revision") else None
        await self._operate(lambda api, id: api.roll_out(id, name, request.source, revision), call)

    async def LoadAdapter(
        self, request: pb.LoadAdapterRequest, call: RpcCall
    ) -> pb.LoadAdapterResponse:
        parts = request.model, request.name, request.source, request.replace
        await self._frontend.load_adapter(*parts)
        return pb.LoadAdapterResponse()

    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, call: RpcCall
    ) -> pb.UnloadAdapterResponse:
        await self._frontend.unload_adapter(request.name)
        return pb.UnloadAdapterResponse()

    async def ClearCaches(
        self, request: pb.ClearCachesRequest, call: RpcCall
    ) -> pb.ClearCachesResponse:
        await self._frontend.clear_caches(request.model)
        return pb.ClearCachesResponse()

    async def _operate(self, start: StartOperation, call: RpcCall) -> None:
        async for step in self._frontend.operate(start):
            await call.write([pb.Progress(step=step).SerializeToString()])
