"""The shapes of worker that a plan may choose from, and how fast each is."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple, Protocol

from load_test.simulator.gpus import GpuSpec
from load_test.simulator.hardware import Device, Hardware, MeasuredDevice
from load_test.simulator.roofline import Parallelism, Roofline
from model_engine.spec import ModelSpec
from relay_protocol.errors import SettingsError
from relay_protocol.settings import ModelSettings, WorkerSettings
from relay_protocol.step_time import LONE_STEP, StepWork
from relay_protocol.views import Profile, Role

_MAX_DP = 64  # as `serve` allows
_TYPICAL_BATCH, _TYPICAL_CHUNK = StepWork(32, 32 * 1024), StepWork().with_chunk(0, 1024)


class Catalog(Protocol):
    @property
    def gpus_per_machine(self) -> float: ...

    def shapes(self, role: Role) -> list[Parallelism]:
        """From the fewest GPUs to the most."""

    def device(self, role: Role, shape: Parallelism) -> Device: ...

    def hardware(self, settings: ModelSettings) -> Hardware:
        """For the shapes that `settings` gives. Raises if one of them cannot serve."""


class MeasuredCatalog(NamedTuple):
    """Profiles say nothing of any shapes but those that they were taken from."""

    profiles: Mapping[str, Profile]
    measured: Mapping[Role, Parallelism]
    gpus_per_machine: float = float("inf")

    def shapes(self, role: Role) -> list[Parallelism]:
        return [self.measured[role]]

    def device(self, role: Role, shape: Parallelism) -> Device:
        return MeasuredDevice(profile_of(role, self.profiles))

    def hardware(self, settings: ModelSettings) -> Hardware:
        return Hardware.measured(self.profiles)


class Pins(NamedTuple):
    """What the user has fixed of one role's shape."""

    tp: int | None = None
    dp: int | None = None
    shares_experts: bool | None = None


class Correction(NamedTuple):
    """The factors by which real steps take longer than calculated ones."""

    decoding: float = 1.0
    prefilling: float = 1.0

    @classmethod
    def between(cls, calculated: Device, measured: Profile) -> "Correction":
        def factor(*works: StepWork) -> float:
            seconds = sum(calculated.step_seconds([work]) for work in works)
            return sum(map(measured.step.predict, works)) / seconds

        return cls(factor(LONE_STEP, _TYPICAL_BATCH), factor(_TYPICAL_CHUNK))


class CorrectedDevice(NamedTuple):
    calculated: Device
    correction: Correction

    @property
    def profile(self) -> Profile:
        return self.calculated.profile

    @property
    def ranks_in_step(self) -> int:
        return self.calculated.ranks_in_step

    def step_seconds(self, works: Sequence[StepWork]) -> float:
        """The more of a step's time its prompts take, the more their factor counts."""
        whole = self.calculated.step_seconds(works)
        plain = [StepWork(work.rows, work.context) for work in works if work.rows]
        decoding = min(whole, self.calculated.step_seconds(plain)) if plain else 0.0
        return decoding * self.correction.decoding + (whole - decoding) * self.correction.prefilling

    def link_speed(self, receiver_tp: int, is_near: bool) -> float:
        return self.calculated.link_speed(receiver_tp, is_near)


class CalculatedCatalog(NamedTuple):
    model: ModelSpec
    gpu: GpuSpec
    settings: WorkerSettings
    pins: Mapping[Role, Pins] = {}
    correction: Correction | None = None
    drafter: ModelSpec | None = None  # one with weights of its own

    @property
    def gpus_per_machine(self) -> float:
        return self.gpu.per_machine

    def shapes(self, role: Role) -> list[Parallelism]:
        """Without shared experts, more workers serve as well as more data-parallel ranks."""
        tp, dp, shares = self.pins.get(role, Pins())
        sizes = [tp] if tp else [2**n for n in range(self.gpu.per_machine.bit_length())]
        sizes = [size for size in sizes if self._can_split(size)]
        experts = min((moe.experts for moe in self.model.moes), default=0)
        shapes = []
        if not (shares and experts):
            shapes += [Parallelism(size, dp or 1) for size in sizes]
        if shares is not False:
            shapes += [
                Parallelism(size, ranks, size * ranks > 1)
                for size in sizes
                for ranks in ([dp] if dp else range(1, _MAX_DP + 1))
                if size * ranks <= experts and (dp or self._is_even(size * ranks))
            ]
        return sorted(set(shapes), key=lambda shape: (shape.gpus, shape.shares_experts, shape.dp))

    def device(self, role: Role, shape: Parallelism) -> Device:
        calculated = self.roofline(shape)
        return CorrectedDevice(calculated, self.correction) if self.correction else calculated

    def shape_of(self, settings: ModelSettings, role: Role) -> Parallelism:
        shares = self.model.shares_experts(settings) and settings.ranks(role) > 1
        return Parallelism(settings.tp(role), settings.dp(role), shares)

    def hardware(self, settings: ModelSettings) -> Hardware:
        roles: list[Role] = ["decode", "prefill"]
        devices = {}
        for role in roles if settings.prefill or settings.planner else roles[:1]:
            self.check_tp(tp := settings.tp(role), f"--{role}-tp")
            worker = self.roofline(shape := self.shape_of(settings, role))
            if not worker.profile.kv_tokens:
                raise SettingsError(
                    f"the model's weights leave no room for KV in {self.gpu.memory:g} GB, with"
                    f" --{role}-tp {tp}. `kvrelay plan` finds a shape that fits"
                )
            devices[str(role)] = self.device(role, shape)
        return Hardware(devices, self.gpu.per_machine)

    def check_tp(self, tp: int, flag: str) -> None:
        self.model.check_ranks(tp, flag)
        if tp > self.gpu.per_machine:
            raise SettingsError(f"{flag} cannot span machines, of {self.gpu.per_machine} GPUs each")

    def roofline(self, shape: Parallelism) -> Roofline:
        return _roofline(self.model, self.gpu, shape, self.settings, drafter=self.drafter)

    def _can_split(self, tp: int) -> bool:
        try:
            self.check_tp(tp, "")
        except SettingsError:
            return False
        return True

    def _is_even(self, gpus: int) -> bool:
        """Whether a worker of this size fills whole machines, or an equal part of one."""
        return 0 in (gpus % self.gpu.per_machine, self.gpu.per_machine % gpus)


_roofline = cache(Roofline)


def profile_of(role: Role, profiles: Mapping[str, Profile]) -> Profile:
    own = (profile for name, profile in profiles.items() if name.startswith(role))
    return next(own, next(iter(profiles.values())))
