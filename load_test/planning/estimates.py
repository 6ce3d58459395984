"""Estimates the rate of every deployment, so that only the promising ones need be simulated."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from kv_cache.groups import groups_of
from load_test.planning.deployments import MAX_GPUS, NO_WORKERS, Deployment, Workers, can_pair
from load_test.planning.question import Question
from load_test.simulator.hardware import Device, Drafting
from load_test.simulator.roofline import Parallelism
from load_test.workloads.traffic import SampleRequest
from relay_protocol.settings import MAX_WORKERS
from relay_protocol.step_time import StepWork
from relay_protocol.views import Role
from router.autoscaling.capacity import (
    Capacity,
    Prompt,
    RankPool,
    RoleModel,
    Traffic,
    split_capacity,
)

_SPLITS = 16  # A large cluster's GPUs are divided between the roles in this many parts.
_SAMPLE = 4000  # requests


class Estimate(NamedTuple):
    rate: float  # requests a second
    deployment: Deployment


class Estimator:
    def __init__(
        self, question: Question, gap: float | None = None, ttft: float | None = None
    ) -> None:
        """`gap` and `ttft` replace the question's targets, in seconds."""
        self._question, model = question, question.settings.model
        requests, target = question.traffic[:_SAMPLE], question.targets.ttft
        context = question.hello("decode", question.reference).max_context
        # The default targets count on borrowed cores, and the estimates only on a worker's own.
        profile = question.catalog.device("decode", question.reference).profile
        scale = 1 if model.ttft_target else profile.core_multiple
        prompts = [
            Prompt(each.prompt_tokens - cached, cached, ttft or scale * target(each.prompt_tokens))
            for each, cached in zip(requests, _cached_tokens(requests), strict=True)
            if each.prompt_tokens < context
        ]
        tokens = sum(each.output_tokens for each in requests)
        read = sum(x.output_tokens * (x.prompt_tokens + x.output_tokens / 2) for x in requests)
        gap = gap or question.gap
        self.traffic = Traffic.of(prompts, tokens / len(requests), read / tokens, gap)
        roles: tuple[Role, ...] = "prefill", "decode"
        self._shapes = {role: question.fitting_shapes(role) for role in roles}
        self._capacities: dict[tuple[Role, Workers], Capacity] = {}
        self._is_always_remote = model.disagg == "always" or model.routing == "round-robin"
        self._may_split = model.disagg != "never"

    def ranked(self, gpus: int) -> list[Estimate]:
        """Every deployment that leaves less than one worker's GPUs unused, from the fastest."""
        found = {each: self.rate(each) for each in self._deployments(gpus)}
        estimates = (Estimate(rate, each) for each, rate in found.items())
        return sorted(estimates, key=lambda each: (-each.rate, each.deployment.gpus))

    def smallest(self, rate: float, is_split: bool) -> Estimate | None:
        """The deployment of this kind with the fewest GPUs that should sustain `rate`."""

        def best(gpus: int) -> Estimate | None:
            own = (each for each in self.ranked(gpus) if each.deployment.is_split == is_split)
            return next((each for each in own if each.rate >= rate), None)

        if (enough := next((2**n for n in range(MAX_GPUS.bit_length()) if best(2**n)), 0)) == 0:
            return None
        return best(bisect_left(range(enough), True, enough // 2 + 1, key=lambda n: bool(best(n))))

    def rate(self, deployment: Deployment) -> float:
        decode = self._of("decode", deployment.decode)
        prefill = self._of("prefill", deployment.prefill) if deployment.is_split else None
        if prefill and self._is_always_remote:
            return min(prefill(0), decode(0))
        return split_capacity(prefill, decode, self.traffic)

    def _deployments(self, gpus: int) -> Iterator[Deployment]:
        for decode in self._filling("decode", gpus):
            yield Deployment(NO_WORKERS, decode)
        unit = 2 ** max(0, math.ceil(math.log2(gpus / _SPLITS)))
        for budget in range(unit, gpus if self._may_split else 0, unit):
            for prefill in self._filling("prefill", budget):
                for decode in self._filling("decode", gpus - prefill.gpus):
                    if can_pair(prefill.shape, decode.shape):
                        yield Deployment(prefill, decode)

    def _filling(self, role: Role, gpus: int) -> list[Workers]:
        """Of the shapes that share experts, only those that leave the fewest GPUs unused."""
        shapes = takewhile(lambda shape: shape.gpus <= gpus, self._shapes[role])
        options = [Workers(min(MAX_WORKERS, gpus // shape.gpus), shape) for shape in shapes]
        most = max((each.gpus for each in options if each.shape.shares_experts), default=0)
        return [each for each in options if each.gpus == most or not each.shape.shares_experts]

    def _of(self, role: Role, workers: Workers) -> Capacity:
        if (role, workers) not in self._capacities:
            drafting = self._question.drafting if role == "decode" else None
            widths = range(1 + self._question.settings.worker.num_drafts if drafting else 1)
            by_width = [self._with_drafts(role, workers, width, drafting) for width in widths]
            self._capacities[role, workers] = lambda local: max(each(local) for each in by_width)
        return self._capacities[role, workers]

    def _with_drafts(
        self, role: Role, workers: Workers, width: int, drafting: Drafting | None
    ) -> Capacity:
        device, traffic = self._question.catalog.device(role, workers.shape), self.traffic
        limits = self._question.hello(role, workers.shape).limits
        rows = min(limits.max_batch_size / (1 + width), self._rows_in_pool(role, workers.shape))
        sizes = rows, limits.max_prefill_tokens, device.ranks_in_step
        pool = RankPool(workers.ranks, device.step_seconds, *sizes)
        if drafting and width:
            pool = pool._replace(step_seconds=partial(_drafting_step, device, drafting, width))
            traffic = traffic._replace(steps=traffic.steps / drafting.tokens(width))
        return RoleModel(pool, traffic, decodes=role == "decode").capacity

    def _rows_in_pool(self, role: Role, shape: Parallelism) -> float:
        hello = self._question.hello(role, shape)
        blocks = math.ceil(self.traffic.context / hello.format.block_size)
        return hello.blocks / groups_of(hello.format).held(blocks)


def _drafting_step(
    device: Device, drafting: Drafting, width: int, works: Sequence[StepWork]
) -> float:
    plain = device.step_seconds([StepWork(works[0].rows, works[0].context)])
    verifying = device.step_seconds([drafting.verified(work, width) for work in works])
    return drafting.passes(width) * plain + verifying


def _cached_tokens(requests: list[SampleRequest]) -> Iterator[int]:
    """What a cache that never evicts would have of each prompt."""
    seen: set[int | None] = set()
    for request in requests:
        cached = sum(x.tokens for x in takewhile(lambda x: x.id in seen, request.segments))
        seen.update((segment.id for segment in request.segments), [request.reply_id])
        yield min(cached, request.prompt_tokens - 1)
