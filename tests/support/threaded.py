"""A cluster in this process: the real router, API servers, links, workers and NIXL, with no Ray."""

import contextlib
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import structs

from guided_decoding.backend import load_grammar_backend
from kvrelay.client.clients import Client
from load_test.simulator.virtual_worker import ROLES
from model_engine.engine import load_encoder, load_engine
from model_engine.loader.summary import ModelSummary
from model_engine.simulated import SimulatedEngine, encode_nothing
from model_engine.step import RankResources
from relay_protocol.control import RouterPeer
from relay_protocol.settings import Settings
from relay_protocol.views import ProcessView
from tests.support.models import FIXED_POLICIES, MODEL, model_path
from tests.support.routers import LoneRouter
from tests.support.waiting import wait_for, wait_until_clean
from worker_runtime.worker import Worker, WorkerIdentity


def real_engine(path, settings):
    return load_engine(path, settings, RankResources())


class ThreadedCluster:
    """Keywords are settings. By default the engine is simulated, with no delay.

    `make_engine(path, settings)` builds another. With `join=False` no worker has joined yet.
    """

    def __init__(self, make_engine=SimulatedEngine, join=True, path=None, **settings):
        os.environ["UCX_NET_DEVICES"] = "lo"
        defaults = {"model": MODEL, "http_port": 0, "grpc_port": 0, "simulated_time_scale": 0}
        if make_engine is SimulatedEngine:
            defaults |= {"engine": "simulated", "kv_blocks": 8192}
        self.settings = Settings.from_flat(**defaults | FIXED_POLICIES | settings)
        self.workers = {}
        self._path = path or model_path()
        self.grammar_backend = load_grammar_backend(
            self._path, ModelSummary.load(self._path).vocab_size
        )
        self._make_engine = make_engine
        self._join = join
        self._threads = ThreadPoolExecutor(64)
        self._serving, self._started = [], []

    def __enter__(self):
        self.routers, self.ports = [], []
        with contextlib.ExitStack() as undo:
            undo.push(self)
            for index in range(self.settings.server.routers):  # Each has ports of its own.
                self.routers.append(LoneRouter(self.settings, self._path, index))
                self.ports.append(self.routers[-1].open())
            self.router, (self.http_port, self.grpc_port) = self.routers[0], self.ports[0]
            self.http_url = f"http://127.0.0.1:{self.http_port}"
            self.grpc_address = f"127.0.0.1:{self.grpc_port}"
            if self.routers[1:]:
                self._introduce_routers()
            if self._join:
                self.join_all()
            undo.pop_all()
        return self

    def __exit__(self, *_):
        for router in self.routers:
            router.close()
        for worker in self._started:
            worker.link.close()
        self._threads.shutdown()
        for serving in self._serving:
            serving.result()

    def _introduce_routers(self):
        peers = {
            index: RouterPeer(
                ProcessView(f"router-{index}", 0, ""), each.link_address().target, True
            )
            for index, each in enumerate(self.routers)
        }
        for router in self.routers:
            router.follow(routers=peers)

    def join_all(self):
        for role in ROLES:
            for index in range(getattr(self.settings.model, role)):
                self.start(self.make_worker(f"{role}-{index}", role, self.settings))
        for view in (router.cluster for router in self.routers):
            wait_for(lambda view=view: view().ready and all(w.blocks.total for w in view().workers))

    def start(self, worker):
        self._started.append(worker)
        routers = [router.link_address for router in self.routers]
        self._serving.append(self._threads.submit(worker.serve, *routers))

    def make_worker(self, name, role, settings):
        engine = self._make_engine(self._path, settings.worker)
        me = WorkerIdentity(name, f"{name}-{secrets.token_hex(6)}", role)
        draft = None
        if settings.worker.draft_model and settings.worker.trained_drafter != "dflash":
            plain = structs.replace(settings.worker, speculative="off")
            draft = self._make_engine(Path(settings.worker.draft_model), plain)
        encode = encode_nothing
        if self._make_engine is not SimulatedEngine:
            encode = load_encoder(self._path, settings.worker, RankResources(threads=2))
        self.workers[name] = Worker(
            me, ROLES, engine, settings.worker, None, self.grammar_backend, draft, encode
        )
        return self.workers[name]

    def client(self, router=0, key=None):
        return Client(f"127.0.0.1:{self.ports[router].grpc}", key or self.settings.server.api_key)

    def view(self):
        return self.router.cluster()

    def wait_until_clean(self):
        wait_until_clean(self.view)
