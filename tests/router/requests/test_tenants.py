"""Tenants that compete for a simulated GPU, through one router or several, and their limits."""

import random
import statistics
from collections import Counter

import pytest

from load_test.simulator.clock import VirtualClock
from load_test.simulator.hardware import MeasuredDevice
from load_test.simulator.virtual_routers import VirtualRouters
from load_test.simulator.virtual_worker import Surroundings, VirtualWorker, hello_of
from relay_protocol.errors import OverloadedError, UnavailableError
from relay_protocol.keys import Tenant
from relay_protocol.requests import FinishReason, Placement, Request, SamplingParams
from relay_protocol.settings import Settings
from router.requests.tenants import TenantAccount, check_token_rate
from tests.support.simulated import H100


class Contest:
    def __init__(self, **settings):
        settings = Settings.from_flat(model="8B", max_batch_size=16, **settings)
        self.clock, self.random = VirtualClock(), random.Random(0)
        self.routers = VirtualRouters(settings, self.clock, 0, self._record)
        self.served, self.waits, self.refused, self._reqs = Counter(), {}, Counter(), {}
        workers = {}
        around = Surroundings(
            settings, self.clock, workers, self.routers.handle_report, counts_rows=False
        )
        for role in "prefill", "decode":
            hello = hello_of(f"{role}-0", role, role, H100, settings)
            workers[role] = VirtualWorker(hello, MeasuredDevice(H100), around)
            self.routers.connect(workers[role])

    def send(self, tenant, rate, seconds, start=0.0, router=None, prompt=500, priority=0):
        for number in range(int(rate * seconds)):
            asked = tenant, router, prompt, priority
            self.clock.at(start + number / rate, lambda asked: self._submit(*asked), asked)

    def run(self, seconds):
        self.clock.at(seconds, lambda _: self.clock.stop(), None)
        self.clock.run()
        return self

    def median_wait(self, tenant):
        return statistics.median(x for req, x in self.waits.items() if req.request.tenant == tenant)

    def _submit(self, tenant, router, length, priority):
        index = self.random.randrange(len(self.routers.cores)) if router is None else router
        prompt, name = [self.random.randrange(10**6)] * length, str(self.random.random())
        request = Request(name, prompt, SamplingParams(max_tokens=40), "", priority, None, tenant)
        try:
            self.routers.cores[index].submit(request, Placement(), self.clock.now)
        except OverloadedError:
            self.refused[tenant] += 1
        self.routers.flush(index)

    def _record(self, req):
        self.waits.setdefault(req, self.clock.now - req.submitted)
        if req.ended:
            self.served[req.request.tenant] += req.prompt.length + req.generated


@pytest.mark.parametrize("routers", [1, 3])
def test_a_flood_delays_only_its_sender(routers):
    idle, flooded = Contest(routers=routers), Contest(routers=routers, max_requests=1000)
    flooded.send("flood", rate=400, seconds=6)  # The pool can serve about 40 a second.
    for contest in idle, flooded:
        contest.send("light", rate=3, seconds=5, start=1)
        contest.run(6)
    assert flooded.median_wait("light") < 2 * idle.median_wait("light")
    assert flooded.median_wait("flood") > 20 * idle.median_wait("light")
    assert flooded.refused.keys() == {"flood"}


@pytest.mark.parametrize(
    ("routers", "second"),
    [(1, {}), (1, {"prompt": 2000}), (1, {"priority": -5}), (2, {"router": 1})],
    ids=["alike", "longer prompts", "more urgent", "another router"],
)
def test_two_floods_are_served_equal_tokens(routers, second):
    contest = Contest(routers=routers)
    contest.send("first", rate=200, seconds=8, router=0)
    contest.send("second", rate=50, seconds=8, **second)
    served = contest.run(8).served
    assert served["first"] == pytest.approx(served["second"], rel=0.15)


def test_a_few_large_reservations_hold_up_no_one_and_take_no_ones_turn():
    contest = Contest()
    [router], large = contest.routers.cores, SamplingParams(max_tokens=40, n=8)
    for name in "ab":
        router.reserve(name, Request(name, [1] * 10, large, tenant="hoarder"), Placement(), 0.0)
    with pytest.raises(OverloadedError, match="not this key's turn"):
        router.reserve("c", Request("c", [1], large, tenant="hoarder"), Placement(), 0.0)
    contest.send("light", rate=2, seconds=2)
    assert len(contest.run(3).waits) == 4 and contest.median_wait("light") < 0.1


def test_a_new_router_learns_the_last_minute_from_another():
    contest = Contest(routers=2)
    contest.send("one", rate=2, seconds=2, router=0)
    old, new = contest.run(5).routers.cores[0], Contest(routers=2).routers.cores[1]
    new.gossip.hear(0, old.gossip.snapshot(5.0), 1005.0)
    assert sum(tokens for _, tokens in new.tenants.account("one", 1006.0).asked) == 4 * 540
    assert not new.tenants.account("one", 1066.0).asked


def test_holding_requests_back_costs_no_throughput():
    served = []
    for tenant in "", "alone":  # A request with no tenant is never held.
        contest = Contest()
        contest.send(tenant, rate=100, seconds=6)
        served.append(contest.run(6).served.total())
    assert served[1] > 0.95 * served[0]


def test_a_tenants_requests_through_two_routers_both_move():
    contest = Contest(routers=2)
    contest.send("one", rate=200, seconds=5, router=0, prompt=500)
    contest.send("one", rate=200, seconds=4, start=1, router=1, prompt=501)
    started = Counter(req.prompt.length for req in contest.run(5).waits)
    assert started[501] > 0.4 * started[500]


def test_a_held_request_that_times_out_says_why_and_leaves_nothing():
    contest = Contest()
    contest.send("one", rate=1000, seconds=0.1)
    router = contest.run(0.1).routers.cores[0]
    *others, last = router.requests.values()
    for req in last, *others:
        router.abort(req, FinishReason.TIMEOUT, 0.1)
    assert isinstance(last.error, UnavailableError) and "its turn" in str(last.error)
    assert router.view(0.1).in_flight == 0 and not router.tenants.active(0.1)


def test_tokens_a_minute_are_counted_over_the_last_minute_in_every_pool():
    tenant = Tenant(tokens_per_minute=100)
    accounts = [TenantAccount().add(60, 0, now=10.0), TenantAccount().add(39, 0, now=30.0)]
    check_token_rate(tenant, accounts, 31.0)
    accounts[1].add(1, 0, now=40.0)
    with pytest.raises(OverloadedError, match="100 tokens a minute") as refusal:
        check_token_rate(tenant, accounts, 41.0)
    assert refusal.value.retry_after == 29  # when the first 60 tokens leave the minute
    check_token_rate(tenant, [each.add(0, 0, 70.0) for each in accounts], 70.0)
