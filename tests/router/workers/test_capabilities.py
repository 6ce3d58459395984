"""The router asks a worker for no more than its engine declares."""

import pytest
from msgspec import structs

from kv_cache.hashes import chain_hashes, root_hash
from kvrelay.config import make_settings
from relay_protocol import messages as m
from relay_protocol.errors import InvalidRequestError
from relay_protocol.requests import FinishReason, Placement, Request, SamplingParams, Token
from relay_protocol.step_time import MeasuredSpeeds, StepTime
from relay_protocol.views import Capabilities, WorkerLoad
from router.autoscaling.reconciler import ReplicaCounts
from router.core import RouterCore
from tests.support.virtual import hello

PULLS = Capabilities(engine="vLLM", handoff="pull", prefix_fetch=False, own_scheduler=False)
NO_FETCH = Capabilities(prefix_fetch=False)
BLIND = Capabilities(
    engine="llama.cpp",
    handoff="none",
    kv_events=False,
    prefix_fetch=False,
    unsupported_options=["logprobs"],
)


class ScriptedRouter:
    """Every worker has 8 blocks of 4 tokens."""

    def __init__(self, workers, **settings):
        self.core = RouterCore(make_settings({"model": "toy"} | settings))
        for name, capabilities in workers.items():
            greeting = hello(name, blocks=8, dtype="toy" if capabilities.kv_events else "other")
            role = "prefill" if name.startswith("prefill") else "decode"
            self.core.add_worker(structs.replace(greeting, role=role, capabilities=capabilities), 0)
        self.introductions = self.commands()

    def submit(self, prompt, sampling=None, **pins):
        sampling = SamplingParams(max_tokens=2, **sampling or {})
        name = f"r{len(self.core.requests)}"
        return self.core.submit(Request(name, list(prompt), sampling), Placement(**pins), 0)

    def commands(self):
        commands = self.core.take_actions(0).commands
        return {name.removesuffix("-i"): each for name, each in commands.items()}

    def report(self, worker, *events, tokens=(), now=0, step=None, kv_events=()):
        speeds = step and MeasuredSpeeds(step, 1e10)
        report = m.Report(f"{worker}-i", WorkerLoad(), events, tokens, kv_events, 0, speeds)
        self.core.handle_report(report, now)

    def cached(self, prompt):
        request = Request("preview", list(prompt), SamplingParams(max_tokens=1))
        candidates = self.core.preview(request, Placement(), 0).candidates
        return {each.worker: each.cached_tokens for each in candidates if each.cached_tokens}


def attached(count=1):
    workers = {f"attached-{index}": BLIND for index in range(count)}
    return ScriptedRouter(workers, attach=[f"http://{name}" for name in workers])


def mixed(**settings):
    workers = {"attached-0": BLIND, "prefill-0": Capabilities(), "decode-0": Capabilities()}
    return ScriptedRouter(workers, attach="http://a", prefill=1, decode=1, **settings)


def test_a_cache_with_no_events_is_estimated_as_an_lru_of_the_prompts_routed_there():
    router, [a, b, c] = attached(2), [[token] * 13 for token in (1, 2, 3)]
    for prompt in a, b, a, c:
        request = router.submit(prompt, decode_worker="attached-1")
        router.commands()
        router.core.abort(request, FinishReason.CANCELLED, 0)
    assert [router.cached(prompt) for prompt in (a, b, c)] == [
        {"attached-1": tokens} for tokens in (12, 8, 12)
    ]
    assert router.core.view(0).workers[1].blocks.cached == 8
    router.core.lose_worker("attached-1-i", 0)
    assert router.cached(a) == {}


def test_an_option_that_any_worker_lacks_is_refused_because_a_request_may_move_there():
    with pytest.raises(InvalidRequestError, match=r"logprobs is not .* llama\.cpp, .* attached-0"):
        mixed().submit([1, 2], {"logprobs": 0}, decode_worker="decode-0")


def test_an_attached_server_does_not_fix_the_format_of_the_cluster():
    assert mixed().core.view(0).dtype == "toy"


def test_a_worker_that_takes_no_kv_gets_no_link_and_prefills_for_itself():
    router = mixed(disagg="always")
    assert "attached-0" not in repr(router.introductions["prefill-0"])
    request = router.submit(range(20), decode_worker="attached-0")
    assert isinstance(router.commands()["attached-0"][0], m.Serve)
    assert (request.receipt.path, request.receipt.reason) == ("local", "decode_cannot_receive_kv")


def test_a_fixed_policy_still_uses_the_workers_that_take_no_kv():
    router = mixed(disagg="always", routing="round-robin")
    requests = [router.submit([token] * 9) for token in range(4)]
    router.commands()
    assert {(each.receipt.decode_worker, each.receipt.path) for each in requests} == {
        ("attached-0", "local"),
        ("decode-0", "remote"),
    }


def test_in_a_pull_decode_is_told_where_the_kv_is_and_samples_the_first_token():
    router = ScriptedRouter({"prefill-0": PULLS, "decode-0": PULLS}, disagg="always")
    assert not router.introductions
    request = router.submit(range(9))
    [receive] = router.commands()["decode-0"]
    attempt = receive.attempt
    router.report("decode-0", m.Manifest(attempt, "decode-0-i", "decode-0-i", 0, [0, 1, 2]))
    assert isinstance(router.commands()["prefill-0"][0], m.Prefill)
    router.report("prefill-0", m.Prefilled(attempt, 0, [], pull_from={"blocks": [5]}), now=1)
    assert router.commands()["decode-0"][0].pull_from == {"blocks": [5]}
    router.report("decode-0", m.Promoted(attempt), tokens=[Token(attempt, 0, 7)], now=3)
    assert ([token.id for token in request.unread], request.receipt.ttft_ms) == ([7], 3000)


def fit(base, per_row=0.0, per_token=0.05):
    return StepTime(base, per_row, 0, per_token, 0)


@pytest.mark.parametrize(
    ("engine", "other", "holder", "wins"),
    [
        # Token timing cannot tell a small difference, or one in decode alone, from its own noise.
        (PULLS, fit(0.09), fit(0.126, per_token=0.07), True),
        (PULLS, fit(0.09), fit(0.27), True),
        (PULLS, fit(0.09), fit(0.27, per_token=0.15), False),
        (NO_FETCH, fit(0.09), fit(0.126), False),
        # No worker can meet the gap target of 0.1 s, however a fit divides the step among terms.
        (NO_FETCH, fit(0.3), fit(0.36), True),
        (NO_FETCH, fit(0.09, 0.21), fit(0.108, 0.252), True),
        (NO_FETCH, fit(0.3), fit(1.2), False),
    ],
)
def test_the_holder_of_a_prompt_gets_it_unless_it_is_clearly_slower(engine, other, holder, wins):
    router = ScriptedRouter({"decode-0": engine, "decode-1": engine}, prefill=0, decode=2)
    held = m.Stored(chain_hashes(range(24), 4, root_hash("toy", "")))
    router.report("decode-0", step=other)
    router.report("decode-1", step=holder, kv_events=[held])
    request = router.submit(range(25))
    router.commands()
    assert request.receipt.decode_worker == ("decode-1" if wins else "decode-0")


def test_a_link_whose_pulls_keep_failing_rests_although_its_requests_succeed():
    router = ScriptedRouter({"prefill-0": PULLS, "decode-0": PULLS}, disagg="always")
    reasons = []
    for token in range(4):
        request = router.submit([token] * 9)
        attempt = router.commands()["decode-0"][-1].attempt
        router.report("decode-0", m.Manifest(attempt, "decode-0-i", "decode-0-i", 0, [0]))
        router.report("prefill-0", m.Prefilled(attempt, 0, [], pull_from={}))
        router.report("decode-0", m.Promoted(attempt), m.Pulled("prefill-0-i", None))
        reasons.append(request.receipt.reason)
    assert reasons == ["disagg_always"] * 3 + ["prefill_resting"]


def test_no_prefill_worker_is_added_to_engines_that_could_not_take_its_kv():
    alone = structs.replace(PULLS, handoff="none")
    router = ScriptedRouter({"decode-0": alone}, engine="vllm", prefill=0)
    router.core.scale(ReplicaCounts(0, 2), 0)
    with pytest.raises(InvalidRequestError, match="no worker here can take KV"):
        router.core.scale(ReplicaCounts(1, 2), 0)


def test_a_request_that_the_engine_refuses_fails_as_invalid_and_is_not_retried():
    router = attached(2)
    request = router.submit(range(9), decode_worker="attached-0")
    [serve] = router.commands()["attached-0"]
    router.report("attached-0", m.Refused(serve.attempt, "llama.cpp answered 400: no"))
    assert isinstance(request.error, InvalidRequestError) and "attached-1" not in router.commands()
