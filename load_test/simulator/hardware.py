"""What times a simulated cluster: real workers' profiles, or calculations from specifications."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from load_test.simulator.shared_cores import on_more_cores
from model_engine.models.llama import Llama
from relay_protocol.step_time import StepWork
from relay_protocol.views import Profile, Role

LLAMA_8B = Llama.read(
    {
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
)


class Device(Protocol):
    """What stands in for the engine and the NIXL agent of one data-parallel rank."""

    @property
    def profile(self) -> Profile: ...

    @property
    def ranks_in_step(self) -> int:
        """How many ranks' work decides the time of a step."""

    def step_seconds(self, works: Sequence[StepWork]) -> float:
        """`works` has one item, unless several ranks share experts."""

    def link_speed(self, receiver_tp: int, is_near: bool) -> float:
        """The bytes a second that it writes to a worker on its own machine, or on another."""


class MeasuredDevice(NamedTuple):
    profile: Profile
    ranks_in_step: int = 1  # The profile was fitted to the slowest rank's work.

    def step_seconds(self, works: Sequence[StepWork]) -> float:
        return max(map(self.profile.step.predict, works))

    def link_speed(self, receiver_tp: int, is_near: bool) -> float:
        return self.profile.link_bytes_per_second


class Overheads(NamedTuple):
    """A request's seconds outside the workers. The first two are from a profile of a router."""

    per_request: float = 1.3e-3  # to read a call and route it
    per_prompt_token: float = 1.8e-6  # to tokenize
    per_message: float = 3e-4  # between a router and a worker

    @classmethod
    def beside(cls, worker: Profile) -> "Overheads":
        """CPU workers leave no core spare, so a message first waits for its reader to get one."""
        return cls(per_message=1e-3) if worker.device == "cpu" else cls()

    def before_routing(self, prompt_tokens: int) -> float:
        return self.per_request + prompt_tokens * self.per_prompt_token


NO_OVERHEADS = Overheads(0.0, 0.0, 0.0)


class Drafting(NamedTuple):
    """How `--speculative` is simulated."""

    acceptance: float  # the chance that a draft token is right, if those before it were
    pass_share: float  # a drafter's pass, as a share of the model's step for the same rows
    is_one_pass: bool = False  # One pass drafts all of a sequence's tokens.

    def tokens(self, width: int) -> float:
        """The mean that a sequence makes in a step with this many drafts."""
        return sum(self.acceptance**depth for depth in range(1 + width))

    def passes(self, width: int) -> float:
        """The time to make those drafts, as a share of a plain step's."""
        return self.pass_share * (min(width, 1) if self.is_one_pass else width)

    @staticmethod
    def verified(work: StepWork, width: int) -> StepWork:
        """Each draft is one more decode row."""
        return work._replace(rows=work.rows * (1 + width), context=work.context * (1 + width))


class Hardware(NamedTuple):
    devices: Mapping[str, Device]  # by a name that may begin with a role
    gpus_per_machine: float = float("inf")
    overheads: Overheads = Overheads()
    drafting: Drafting | None = None

    @classmethod
    def measured(cls, profiles: Mapping[str, Profile]) -> "Hardware":
        devices = {name: MeasuredDevice(profile) for name, profile in profiles.items()}
        return cls(devices, overheads=Overheads.beside(next(iter(profiles.values()))))

    @property
    def first(self) -> Device:
        return next(iter(self.devices.values()))

    @property
    def ranks_sharing_cores(self) -> int:
        """How many ranks lend each other their idle cores, as on the machine of the profiles."""
        profiles = [device.profile for device in self.devices.values()]
        lenders = (x.core_multiple * (x.tp or 1) for x in profiles if x.core_multiple > 1)
        return round(max(lenders, default=1))

    def device(self, role: Role, index: int) -> Device:
        """A role cycles through the devices named after it, or else through all of them."""
        own = [device for name, device in self.devices.items() if name.startswith(role)]
        turns = own or list(self.devices.values())
        return turns[index % len(turns)]


def idle_step_seconds(device: Device, work: StepWork) -> float:
    """A step's time while every other rank and worker is idle."""
    seconds = device.step_seconds([work] + [StepWork()] * (device.ranks_in_step - 1))
    return on_more_cores(device.profile, seconds, device.profile.core_multiple)


def idle_prefill_seconds(device: Device, tokens: int) -> float:
    chunk = device.profile.limits.max_prefill_tokens
    works = (StepWork().with_chunk(at, min(chunk, tokens - at)) for at in range(0, tokens, chunk))
    return sum(idle_step_seconds(device, work) for work in works)
