"""Starts one vLLM, waits until it serves, and makes a worker of it."""

import asyncio
import os
import secrets
import socket
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

import zmq.asyncio

from engine_adapter.client import EngineClient
from engine_adapter.completions import ServedModels, VllmCompletions
from engine_adapter.config import AdapterConfig
from engine_adapter.vllm import command
from engine_adapter.vllm.adapter import VllmAdapter
from engine_adapter.vllm.command import LOOPBACK, SERVED_NAME, VllmAddresses
from engine_adapter.vllm.installation import VllmInstallation
from engine_adapter.vllm.metrics import read_metrics
from engine_adapter.vllm.process import VllmProcess
from kv_transfer.nixl.backends import set_environment
from model_engine.loader.checkpoint import revision
from model_engine.step import RankResources
from relay_protocol.errors import KvRelayError, SettingsError, UnavailableError
from relay_protocol.settings import StepLimits
from relay_protocol.views import Capabilities

_KEEP_ALIVE_S = 3  # vLLM closes an idle connection after 5 s.
_START_POLL_S = 0.25
_START_SHARE = 0.8  # of the controller's limit on a start, whose error would not have vLLM's log


@asynccontextmanager
async def start_vllm(
    config: AdapterConfig, model: str, commit: str | None, resources: RankResources
) -> AsyncIterator[VllmAdapter]:
    """`model` is a folder, or else a name for vLLM to download at `commit`.

    If vLLM fails, at its start or later, the error has the end of its log.
    """
    launch = _VllmLaunch(config, resources)
    what = f"the vLLM of {config.name} did not start"
    with ExitStack() as stack:
        turn = stack.enter_context(await _turn_to_start(resources))
        process = launch.spawn(stack, model, commit)
        try:
            async with launch.client() as client:
                adapter = await launch.join(client, process, commit or revision(config.folder))
                turn.close()
                what = f"the vLLM of {config.name} was lost"
                yield adapter
        except SettingsError:
            raise
        except KvRelayError as error:
            stack.close()
            raise UnavailableError(process.explain(f"{what} ({error})")) from None


class _VllmLaunch:
    def __init__(self, config: AdapterConfig, resources: RankResources) -> None:
        self._config, self._resources, self._settings = config, resources, config.settings.worker
        self._ranks = config.settings.model.ranks(config.role)
        self._vllm = vllm = VllmInstallation.find(self._settings.engine_python)
        # NIXL's progress thread keeps a core busy, so a cluster with no split does without it.
        is_split = config.settings.model.prefill > 0 and config.settings.model.disagg != "never"
        if is_split and config.role == "prefill" and not vllm.has_nixl:
            raise SettingsError(
                f"{vllm.python} has no nixl, which vLLM needs to hand KV from prefill to decode."
                " Install it there, or pass --prefill 0"
            )
        self._hands_off = is_split and vllm.has_nixl
        self._deadline = time.monotonic() + _START_SHARE * self._settings.joining_timeout
        self._api_key = secrets.token_hex(32)

    def spawn(self, stack: ExitStack, model: str, commit: str | None) -> VllmProcess:
        """Closing `stack` ends vLLM, and frees its ports and its folder."""
        settings, resources, host = self._settings, self._resources, self._config.machine.address
        folder = Path(tempfile.mkdtemp(prefix="kvrelay-vllm-"))
        self._addresses = addresses = VllmAddresses(
            _reserve_port(stack, LOOPBACK),
            f"ipc://{folder}/events",
            host,
            _reserve_port(stack, host),
        )
        role = self._config.role if self._hands_off else None
        flags = command.serve_flags(settings, resources, self._ranks, role, addresses)
        # -P keeps the working directory off vLLM's import path.
        program = [self._vllm.python, "-P", "-m", "vllm.entrypoints.cli.main", "serve", model]
        set_environment(settings.nixl_backend, on_gpu=resources.gpu is not None)
        variables = os.environ | command.environment(resources, self._ranks, role, addresses)
        variables |= {"VLLM_API_KEY": self._api_key, "VLLM_RPC_BASE_PATH": str(folder)}
        # vLLM runs tools of its own environment, such as ninja.
        variables["PATH"] = os.pathsep.join([str(Path(program[0]).parent), *os.get_exec_path()])
        pinned = ["--revision", commit] if commit else []
        process = VllmProcess([*program, *pinned, *flags], variables, folder)
        stack.enter_context(closing(process))

        context = stack.enter_context(zmq.asyncio.Context())
        self._kv_events = stack.enter_context(context.socket(zmq.SUB))
        self._kv_events.set_hwm(0)  # ZeroMQ would drop events past a limit.
        self._kv_events.subscribe(b"")
        self._kv_events.connect(addresses.events)
        return process

    def client(self) -> EngineClient:
        url = f"http://{LOOPBACK}:{self._addresses.http_port}"
        return EngineClient(f"vLLM {self._vllm.version}", url, self._api_key, _KEEP_ALIVE_S)

    async def join(self, client: EngineClient, process: VllmProcess, revision: str) -> VllmAdapter:
        config, settings, on_gpu = self._config, self._settings, self._resources.gpu is not None
        [served, *_] = (await _wait_until_serving(client, process, self._deadline)).data
        metrics = await read_metrics(client)
        if metrics.block_size % settings.block_size:
            size = metrics.block_size
            raise SettingsError(f"vLLM chose blocks of {size} tokens: pass --block-size {size}")
        engine = VllmCompletions(client, SERVED_NAME, config.grammars.token_bytes)
        await engine.try_grammar()
        capabilities = Capabilities(
            engine=client.name,
            handoff="pull" if self._hands_off else "none",
            prefix_fetch=False,
            exact_resume=False,
            own_scheduler=False,
            unsupported_options=["adaptive_sampling"],
        )
        dtype = config.model.dtype if settings.dtype == "auto" else settings.dtype
        hello = config.hello(
            capabilities,
            config.kv_format(revision, dtype, layout=client.name),
            "cuda" if on_gpu else "cpu",
            metrics.pool_tokens // settings.block_size,
            served.max_model_len or config.model.max_position_embeddings,
            StepLimits.of(settings, on_gpu),
            self._ranks,
        )
        adapter = VllmAdapter(config, hello, engine, process, self._kv_events, metrics)
        await adapter.timer.calibrate(engine)
        process.record_started()
        return adapter


async def _turn_to_start(resources: RankResources) -> socket.socket:
    """vLLM takes any memory that is allocated while it starts to be its own.

    So engines that share a GPU start one at a time. The lock is a socket with an abstract name,
    which leaves no file, and is held until the socket is closed.
    """
    lock = socket.socket(socket.AF_UNIX)
    while resources.gpu is not None and resources.gpu_share < 1:
        try:
            lock.bind(f"\0kvrelay-vllm-{os.environ.get('CUDA_VISIBLE_DEVICES', '')}")
            break
        except OSError:
            await asyncio.sleep(_START_POLL_S)
    return lock


async def _wait_until_serving(
    client: EngineClient, process: VllmProcess, deadline: float
) -> ServedModels:
    while not process.has_exited:
        if time.monotonic() > deadline:
            raise UnavailableError("it took too long; --step-timeout raises that limit")
        try:
            return await asyncio.wait_for(client.call("/v1/models", ServedModels), 1)
        except (UnavailableError, TimeoutError):
            await asyncio.sleep(_START_POLL_S)
    raise UnavailableError("it exited")


def _reserve_port(stack: ExitStack, host: str) -> int:
    """A socket that is bound and does not listen keeps the port from all but vLLM's listener."""
    holder = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return int(holder.getsockname()[1])
