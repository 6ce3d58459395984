"""A real cluster on a Ray of this process's own, so that tests can reach inside its workers."""

import contextlib
import itertools
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray

from kvrelay import Client, KvRelayError
from kvrelay.client.outputs import joined
from kvrelay.config import make_settings
from kvrelay.controller.deployment import deploy
from tests.support.waiting import wait_for, wait_until_clean

REMOTE = {"prefill_worker": "prefill-0"}
TRANSPORTS = {"cma": "sm,tcp", "tcp": "tcp"}


@contextlib.contextmanager
def rigged(transport, **settings):
    """A float32 cluster. Every prompt is local unless it is pinned, or `disagg` says otherwise."""
    defaults = {"dtype": "float32", "device": "cpu", "http_port": 0, "grpc_port": 0}
    defaults |= {"disagg": "isl-bounding", "bypass_ratio": 2, "max_prefill_tokens": 32}
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("PYTHONPATH", str(Path(__file__).parents[2]))  # for `tampering`
        environment.setenv("UCX_TLS", TRANSPORTS[transport])
        with (
            deploy(make_settings(defaults | settings)) as deployment,
            Client(deployment.grpc_address, settings.get("api_key")) as client,
        ):
            yield Rig(deployment, client, transport)


def tokens(length, topic=0):
    return [1000 + hash((topic, at)) % 9000 for at in range(length)]


def wait_for_start(condition, what="the condition"):
    """It asks seldom, because a process that is starting needs the CPU."""
    return wait_for(lambda: condition() or time.sleep(0.1), what, timeout=120)


class Rig:
    def __init__(self, deployment, client, transport):
        self.deployment, self.client, self.transport = deployment, client, transport

    def inside(self, worker, function):
        return ray.get(self.actor(worker).__ray_call__.remote(function))

    def actor(self, worker, rank=0):
        return ray.get_actor(f"{self.worker(worker).incarnation}/{rank}")

    def worker(self, name):
        return next(worker for worker in self.client.cluster().workers if worker.id == name)

    def decode(self):
        return self.worker("decode-0")

    def signal(self, name, number):
        os.kill((worker := self.worker(name)).pid, number)
        return worker

    def wait_for_replacement(self, old):
        def is_there():
            new = self.worker(old.id)
            return new.incarnation != old.incarnation and new.state == "ready"

        wait_for_start(is_there, f"a new {old.id}")

    def settle(self):
        wait_for_start(lambda: all(w.state == "ready" for w in self.client.cluster().workers))
        wait_until_clean(self.client.cluster)

    def stream(self, prompt, count, **options):
        """By default the request is greedy, and finds nothing cached."""
        defaults = {"temperature": 0, "cache_salt": uuid.uuid4().hex}
        return self.client.stream(prompt, max_tokens=count, **defaults | options)

    def generate(self, prompt, count, **options):
        return joined(list(self.stream(prompt, count, **options)))

    @contextlib.contextmanager
    def pacing(self):
        """Yields a pause for a user to make between requests. It is long while a worker starts.

        Users that never rest would take most of the CPU, and the start would take far longer.
        """
        whole, stop = threading.Event(), threading.Event()

        def watch():
            while not stop.wait(0.1):
                with contextlib.suppress(KvRelayError):
                    (whole.clear if self.client.cluster().starting else whole.set)()

        whole.set()
        with ThreadPoolExecutor(1) as thread:
            watching = thread.submit(watch)
            try:
                yield lambda: whole.wait(1)
            finally:
                stop.set()
        watching.result()

    @contextlib.contextmanager
    def load(self, users=4, paced=True, **options):
        """Requests run throughout. None may fail, or differ from the same one run alone."""
        prompts = [tokens(20 + 9 * topic, topic) for topic in range(users)]
        wanted = [self.generate(prompt, 24).token_ids for prompt in prompts]
        outputs, stop = [], threading.Event()

        def user(topic):
            for _ in itertools.takewhile(lambda _: not stop.wait(0.01), range(10_000)):
                outputs.append(output := self.generate(prompts[topic], 24, **options))
                assert output.token_ids == wanted[topic]
                if paced:
                    pause()

        with self.pacing() as pause, ThreadPoolExecutor(users) as threads:
            running = [threads.submit(user, topic) for topic in range(users)]
            try:
                yield outputs
            finally:
                stop.set()
        for each in running:
            each.result()
