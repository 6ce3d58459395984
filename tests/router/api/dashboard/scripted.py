"""A real router with scripted workers, so that a test can put a large cluster in any state."""

import asyncio
import http.client
import json
import secrets
import time
from contextlib import closing, contextmanager

from msgspec.structs import replace

from kvrelay.client.clients import Client
from relay_protocol import messages as m
from relay_protocol.requests import Token
from relay_protocol.settings import Settings, StepLimits
from relay_protocol.shard import rank_ids
from relay_protocol.views import ATTACHED, Blocks, Capabilities, WorkerLoad
from router.autoscaling.reconciler import ReplicaCounts
from tests.support.models import FIXED_POLICIES, MODEL
from tests.support.routers import LoneRouter

BLOCKS = 100_000
TOKEN = 7
LLAMA_CPP = Capabilities(engine="llama.cpp", handoff="none", kv_events=False)
ENDLESS = 1000  # a request with this `max_tokens` gets one token, and then stays in flight


class ScriptedWorker:
    """Plays either role's side of the protocol, and answers each command at once."""

    def __init__(self, router, name, incarnation=None, dp_ranks=1):
        self.name, self._dp_ranks = name, dp_ranks
        self.incarnation = incarnation or secrets.token_hex(6)
        self.load = WorkerLoad(Blocks(BLOCKS))
        self._router = router
        self._received = {}  # by attempt: the request whose prompt another worker computes

    def join(self):
        is_attached = self.name.startswith("attached")
        hello = m.Hello(
            worker=self.name,
            incarnation=self.incarnation,
            role="prefill" if self.name.startswith("prefill") else "decode",
            pid=1,
            device=ATTACHED if is_attached else "cuda:0",
            capabilities=LLAMA_CPP if is_attached else Capabilities(),
            blocks=BLOCKS,
            max_context=2048,
            limits=StepLimits(64, 512, 576),
            format=m.KvFormat("revision", "float32", 16, "layout", 16),
            endpoint=m.Endpoint(self.incarnation, BLOCKS),
            dp_ranks=self._dp_ranks,
        )
        self._router.add_worker(hello, self._receive)
        self.report()

    def report(self, events=(), tokens=()):
        report = m.Report(self.incarnation, self.load, list(events), list(tokens), [], 0)
        self._router.handle_reports([report])

    def _receive(self, commands):
        for command in commands:
            asyncio.get_running_loop().call_soon(self._handle_command, command)

    def _handle_command(self, command):
        match command:
            case m.Serve(attempt, request):
                first, *rest = _tokens(attempt, request)
                self.report([m.Prefilled(attempt, 0, [first])], rest)
            case m.Receive(attempt, request):
                self._received[attempt] = request
                self.report([m.Manifest(attempt, self.incarnation, self.incarnation, 0, [0, 1, 2])])
            case m.Prefill(request, manifest):
                self.report(
                    [m.Prefilled(manifest.attempt, 0, _tokens(manifest.attempt, request)[:1])]
                )
            case m.Prefilled(attempt):
                self.report(
                    [m.Promoted(attempt)], _tokens(attempt, self._received.pop(attempt))[1:]
                )


def _tokens(attempt, request):
    sampling = request.sampling
    count = 1 if sampling.max_tokens == ENDLESS else sampling.max_tokens
    return [Token(attempt, 0, TOKEN, sampling.finish_reason(TOKEN, n + 1)) for n in range(count)]


class ScriptedCluster:
    """Keywords are settings. A prompt goes to a prefill worker only if it names one."""

    def __init__(self, folder, **settings):
        defaults = {"model": MODEL, "http_port": 0, "grpc_port": 0, "bypass_ratio": 2.0}
        self._folder = folder
        self._settings = FIXED_POLICIES | defaults | settings
        self._server = None
        self.start()

    def start(self, **changes):
        """Start a router. A later one listens on the same HTTP port."""
        settings = Settings.from_flat(**self._settings | changes)
        self._server = LoneRouter(settings, self._folder)
        self.router, self.frontend = self._server.router, self._server.frontend
        self.follow = self._server.follow
        self.workers = {}
        started = ReplicaCounts(settings.model.prefill, settings.model.decode).replicas()
        for name, role in started.items():
            self.join(name, settings.model.dp(role))
        for name in settings.model.attached:
            self.join(name)
        self.ports = self._server.open()
        self._settings["http_port"] = self.ports.http
        self.url = f"http://127.0.0.1:{self.ports.http}"
        self.client = Client(f"127.0.0.1:{self.ports.grpc}", settings.server.api_key)

    def stop(self):
        if self._server is not None:
            self.client.close()
            self._server.close()
            self._server = None

    def on_loop(self, function, *arguments):
        async def call():
            return function(*arguments)

        return self._server.call(call())

    def join(self, name, ranks=1):
        incarnations = rank_ids(secrets.token_hex(6), ranks)
        for rank, incarnation in zip(rank_ids(name, ranks), incarnations, strict=True):
            self.workers[rank] = ScriptedWorker(self.router, rank, incarnation, ranks)
            self.on_loop(self.workers[rank].join)

    def add_pool(self, workers, name=None, **spec):
        """Add a model, or with no `name` a second pool of the first model."""
        pools = self.frontend.spec.pools
        settings = pools[0].settings.replace(served_model_name=name) if name else pools[0].settings
        pool = replace(pools[0], id=f"added-{len(pools)}", settings=settings, **spec)
        self.follow(pools=[*pools, pool])
        for worker in workers:
            self.on_loop(ScriptedWorker(self.frontend.pools.by_id[pool.id].router, worker).join)
        return pool

    def kill(self, name):
        self.on_loop(self.router.lose_worker, self.workers.pop(name).incarnation)

    def drain(self, name):
        self.on_loop(self.router.start_worker_drain, self.workers[name].incarnation)

    def scale(self, prefill, decode):
        """Unlike the client's call, this does not wait for the new workers."""
        self.on_loop(self.router._core.scale, ReplicaCounts(prefill, decode), time.monotonic())

    def fail_to_start(self, causes):
        self.on_loop(self.router._core.reconciler._failures.update, causes)

    def set_load(self, name, load):
        self.workers[name].load = load
        self.on_loop(self.workers[name].report)

    def generate(self, count=1, prefill=None, decode="decode-0", **options):
        for _ in range(count):
            pins = {"prefill_worker": prefill, "decode_worker": decode}
            self.client.generate([TOKEN] * 40, **{"max_tokens": 5} | pins | options)

    @contextmanager
    def send(self, path, body=None):
        """A dict is sent as JSON, and an iterator in chunks."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.ports.http)) as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, path, data, {"Content-Type": "application/json"})
            yield connection

    def fetch(self, path, body=None):
        with self.send(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read()
