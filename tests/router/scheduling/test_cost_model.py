"""What the router makes of measured speeds, of priorities, and of streams that must resume."""

from itertools import permutations

import pytest
from msgspec import structs

from relay_protocol.messages import LinkSpeed, Report, Stored
from relay_protocol.requests import Placement, Request, SamplingParams
from relay_protocol.settings import Settings
from relay_protocol.step_time import OPTIMISTIC_BANDWIDTH, TYPICAL_ON_CPU, MeasuredSpeeds, StepTime
from relay_protocol.views import Blocks, WorkerLoad
from router.core import RouterCore
from router.scheduling.backlog import PrefillOrder
from router.scheduling.disagg import Reason
from router.scheduling.prefix_index import HashedPrompt
from router.scheduling.routing import RetryContext
from tests.support.virtual import VirtualCluster, hello


class Router(RouterCore):
    """Its workers only say what a test has them say. A block has 4 tokens, and 4 bytes."""

    def __init__(self, **settings):
        super().__init__(Settings.from_flat(model="toy", **settings))
        for name in self.reconciler.replicas:
            self.add_worker(hello(name, blocks=4096), 0)
            self.tell(name, step=TYPICAL_ON_CPU)
        self.workers = self.registry.by_name

    def tell(self, name, *events, step=None, stored=()):
        timing, kv_events = (
            step and MeasuredSpeeds(step, OPTIMISTIC_BANDWIDTH),
            [Stored(stored)] if stored else [],
        )
        self.handle_report(
            Report(f"{name}-i", WorkerLoad(Blocks(4096)), list(events), [], kv_events, 0, timing), 0
        )

    def ask(self, token, length, priority=0, n=1, **pins):
        sampling = SamplingParams(max_tokens=9, n=n)
        request = Request(str(token), [token] * length, sampling, priority=priority)
        return self.submit(request, Placement(**pins), 0)

    def link(self, sender, receiver):
        return self._speeds.bandwidth(self.workers[sender], self.workers[receiver])


def slower(factor):
    return StepTime(*(factor * term for term in structs.astuple(TYPICAL_ON_CPU)))


def test_a_link_keeps_its_own_speed_whoever_reports_last():
    router = Router(decode=3)
    router.tell("prefill-0", LinkSpeed("decode-0-i", 1e6), LinkSpeed("decode-1-i", 3e9))
    router.tell("decode-0", step=TYPICAL_ON_CPU)
    assert [router.link("prefill-0", f"decode-{n}") for n in range(3)] == [1e6, 3e9, 3e9]


@pytest.mark.parametrize("fast", ["0", "1"])
def test_a_remote_prompt_takes_the_faster_link_at_either_end(fast):
    router = Router(decode=2, disagg="always")
    speeds = [LinkSpeed(f"decode-{n}-i", 1e6 if n == fast else 10) for n in "01"]
    router.tell("prefill-0", *speeds)
    assert router.ask(1, 400).receipt.decode_worker == f"decode-{fast}"
    router = Router(prefill=2, disagg="always")
    for n in "01":
        router.tell(f"prefill-{n}", LinkSpeed("decode-0-i", 1e6 if n == fast else 10))
    assert router.ask(1, 400).receipt.prefill_worker == f"prefill-{fast}"


def test_a_slow_link_is_tried_again_after_256_rounds():
    router = Router()
    router.tell("prefill-0", LinkSpeed("decode-0-i", 10))
    router._speeds._bookings += 2 * 256
    assert router.link("prefill-0", "decode-0") == 10
    router._speeds._bookings += 1
    assert router.link("prefill-0", "decode-0") == OPTIMISTIC_BANDWIDTH


def test_a_worker_times_each_of_its_links_apart():
    cluster = VirtualCluster(decode=2, disagg="always", kv_blocks=400)
    for number in range(8):
        decode = f"decode-{number % 2}"
        request = Request(str(number), [number] * 40, SamplingParams(max_tokens=2))
        cluster.fabric.hold_all = True
        cluster.submit(request, decode_worker=decode)
        cluster.run()
        cluster.elapse(0.2 if decode == "decode-0" else 4)
        cluster.fabric.hold_all = False
        cluster.run()
    sender = cluster.workers["prefill-0"].core
    heard = cluster.router._speeds._links[cluster.router.registry.by_name["prefill-0"]]
    speeds = {workers.hello.incarnation: each.bytes_per_second for workers, each in heard.items()}
    assert speeds == {name: fit.bytes_per_second for name, fit in sender._bandwidths.items()}
    assert speeds["decode-0-i"] > 5 * speeds["decode-1-i"]


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_the_typical_worker_is_the_median_whatever_the_order_of_reports(order):
    router, steps = Router(prefill=0, decode=3), [slower(1), slower(2), slower(50)]
    for number in order:
        router.tell(f"decode-{number}", step=steps[number])
    assert router._speeds.median_step == steps[1]


def test_an_urgent_request_goes_to_the_worker_where_it_can_preempt():
    router = Router(prefill=0, decode=2)
    router.ask(1, 4000, priority=100, n=64, decode_worker="decode-0")
    router.ask(2, 2000, priority=-100, n=64, decode_worker="decode-1")
    usual, urgent = (router.ask(3 + n, 40, priority).receipt for n, priority in enumerate([100, 0]))
    assert (usual.decode_worker, urgent.decode_worker) == ("decode-1", "decode-0")
    assert urgent.predicted_ttft_ms < usual.predicted_ttft_ms / 5


def test_a_moved_stream_reaches_routing_as_interrupted():
    cluster = VirtualCluster(prefill=0, decode=2)
    req = cluster.submit(
        Request("", [1] * 9, SamplingParams(max_tokens=99)), decode_worker="decode-0"
    )
    cluster.run(until=lambda: req.generated > 3)
    cluster.kill("decode-0")
    cluster.beat()
    survivor = cluster.router.registry.by_name["decode-1"]
    backlog = cluster.router._bookings.loads[survivor.index].backlog
    assert list(backlog._by_order) == [PrefillOrder(0, is_new=False)]


def test_a_prompt_that_is_routed_again_counts_once_as_demand():
    router = Router(prefill=0, decode=2)
    req, bookings = router.ask(1, 400, decode_worker="decode-0"), router._bookings
    before = bookings.total_prompts, bookings.total_prefill_seconds
    router.lose_worker("decode-0-i", 0)
    router.handle_heartbeat("decode-1-i")
    router.take_actions(0)
    assert req.receipt.decode_worker == "decode-1"
    assert (bookings.total_prompts, bookings.total_prefill_seconds) == before > (0, 0)


def test_an_interrupted_stream_is_costed_ahead_of_prompts_and_fetches_its_prefix():
    router = Router(decode=2, ttft_target=2000)
    router.ask(1, 9, decode_worker="decode-1")
    prompt = HashedPrompt.of(
        Request("", [2] * 400, SamplingParams(max_tokens=999)), router.registry.format
    )

    def route(generated):
        retry = RetryContext(Reason.DECODE_LOST, router.workers["decode-0"], local_only=True)
        return router._routing.preview(prompt._replace(generated=generated), Placement(), 0, retry)

    router.settings = router._routing.settings = router.settings.replace(disagg="never")
    router.ask(3, 4000, decode_worker="decode-1")
    waits = [route(generated).route.predicted_ttft_ms for generated in (0, 1, 400)]
    assert 5 * waits[1] < waits[0] and 1.5 * waits[1] < waits[2]
    router.tell("prefill-0", stored=prompt.hashes)
    assert route(1).route.prefix_source == "prefill-0"
