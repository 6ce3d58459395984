"""What a plan is asked: a model, the hardware to choose from, some traffic and its targets."""

from functools import cached_property
from typing import Any, NamedTuple

from msgspec import structs

from load_test.outcomes import LatencyTargets
from load_test.planning.catalog import Catalog
from load_test.planning.deployments import Deployment
from load_test.search import allowed_misses
from load_test.simulator.hardware import Drafting, Hardware, Overheads
from load_test.simulator.roofline import Parallelism
from load_test.simulator.simulation import Simulation, targets_of
from load_test.simulator.trial import Trial, Verdict, Window, settling_seconds
from load_test.simulator.virtual_worker import hello_of
from load_test.workloads.traffic import MAX_REQUESTS, SampleRequest
from relay_protocol.messages import Hello
from relay_protocol.settings import ServerSettings, Settings
from relay_protocol.step_time import LONE_STEP
from relay_protocol.views import Role

_MIN_DECODE_RANKS = 4  # With fewer, routing and queueing would be unlike the whole cluster's.
_IDLE_SAMPLE, _IDLE_SECONDS = 20, 300.0  # requests, and the time between them


class TrialSetup(NamedTuple):
    deployment: Deployment
    sample: Deployment  # the workers that are simulated, at their share of the rate
    seconds: float  # of warm-up
    flags: dict[str, Any]  # settings that replace the question's

    @property
    def share(self) -> float:
        return self.sample.decode.number / self.deployment.decode.number

    def requests(self, rate: float) -> int:
        """The fewest that a trial at this rate can play."""
        return Window.size(rate * self.share, self.seconds)


class Question:
    max_requests = 4000  # A cluster that needs more to settle is sampled, if it can be.

    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        traffic: list[SampleRequest],
        seed: int = 0,
        drafting: Drafting | None = None,
        min_requests: int = 0,
    ) -> None:
        """Each trial plays at least `min_requests`, and more if its queues need that to settle."""
        if settings.server.max_requests == ServerSettings().max_requests:
            settings = settings.replace(max_requests=MAX_REQUESTS)  # It would cap a large cluster.
        self.settings, self.catalog = settings.replace(planner=False), catalog
        self.traffic, self.seed, self.drafting = traffic, seed, drafting
        self.gap, self.min_requests = settings.worker.itl_target / 1000, min_requests
        self.mean_output = sum(each.output_tokens for each in traffic) / len(traffic)
        lengths = sorted((each.prompt_tokens for each in traffic), reverse=True)
        self.needed_context = 1 + lengths[int(allowed_misses(len(lengths)))]

    def hello(self, role: Role, shape: Parallelism) -> Hello:
        """The sizes that a worker of this shape would have."""
        return hello_of("", "", role, self.catalog.device(role, shape).profile, self.settings)

    def fitting_shapes(self, role: Role) -> list[Parallelism]:
        """Those with room for the weights, and for enough of the prompts."""
        return [
            shape
            for shape in self.catalog.shapes(role)
            if self.catalog.device(role, shape).profile.kv_tokens
            and self.hello(role, shape).max_context >= self.needed_context
        ]

    @cached_property
    def reference(self) -> Parallelism:
        """The smallest worker that could meet the gap target. It sets the first-token targets."""
        shapes = self.fitting_shapes("decode")
        steps = {x: self.catalog.device("decode", x).step_seconds([LONE_STEP]) for x in shapes}
        fastest = min(shapes, key=steps.__getitem__)
        return next((shape for shape in shapes if steps[shape] < self.gap), fastest)

    @property
    def targets(self) -> LatencyTargets:
        """Every deployment is judged by the same targets."""
        device = self.catalog.device("decode", self.reference)
        hardware = Hardware({"decode": device}, overheads=Overheads.beside(device.profile))
        return targets_of(self.settings, hardware)

    def simulation(self, deployment: Deployment, share: float = 1.0, **flags: Any) -> Simulation:
        """The deployment may be this `share` of a cluster, spread over as many machines."""
        settings = self.settings.replace(**deployment.flags | flags)
        hardware = self.catalog.hardware(settings.model)
        per_machine = hardware.gpus_per_machine * share
        hardware = hardware._replace(gpus_per_machine=per_machine, drafting=self.drafting)
        return Simulation(settings, hardware, self.seed)

    def trial_setup(self, deployment: Deployment, rate: float, **flags: Any) -> TrialSetup:
        """How to try the deployment at rates near this one."""
        seconds = settling_seconds(self.traffic, self.targets, self._slowest_gap(deployment, rate))
        setups = [
            TrialSetup(deployment, sample, seconds, flags)
            for sample in deployment.samples()
            if sample == deployment or sample.decode.ranks >= _MIN_DECODE_RANKS
        ]
        enough = max(self.min_requests, self.max_requests)
        return next((each for each in setups if each.requests(rate) <= enough), setups[-1])

    def run_trial(self, setup: TrialSetup, rate: float) -> Verdict:
        window = Window.of(self.traffic, rate * setup.share, setup.seconds, self.min_requests)
        simulation = self.simulation(setup.sample, setup.share, **setup.flags)
        return Trial(simulation, window, self.targets).run()

    def idle_miss_reason(self, deployment: Deployment) -> str | None:
        """Say how sampled requests most often miss the targets when each has the cluster alone."""
        sample = self.traffic[:: max(1, len(self.traffic) // _IDLE_SAMPLE)]
        apart = [structs.replace(each, at=n * _IDLE_SECONDS) for n, each in enumerate(sample)]
        return self.targets.most_common_miss(self.simulation(deployment).run(apart))

    def _slowest_gap(self, deployment: Deployment, rate: float) -> float:
        """Mean gaps stay under their target, and under that at which every batch would be full."""
        rows = self.hello("decode", deployment.decode.shape).limits.max_batch_size
        return min(self.gap, deployment.decode.ranks * rows / (rate * self.mean_output))
