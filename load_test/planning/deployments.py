"""The ways in which a number of GPUs can serve a model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from load_test.simulator.roofline import Parallelism

MAX_GPUS = 1024
_ROUNDING = 0.05  # A sample's share of prefill workers may be off by this much.


class Workers(NamedTuple):
    """The workers of one role."""

    number: int
    shape: Parallelism

    @property
    def gpus(self) -> int:
        return self.number * self.shape.gpus

    @property
    def ranks(self) -> int:
        """Data-parallel ones."""
        return self.number * self.shape.dp

    def __str__(self) -> str:
        return f"{self.number} × {self.shape}" if self.number else "none"


NO_WORKERS = Workers(0, Parallelism())


class Deployment(NamedTuple):
    prefill: Workers
    decode: Workers

    @property
    def gpus(self) -> int:
        return self.prefill.gpus + self.decode.gpus

    @property
    def is_split(self) -> bool:
        return self.prefill.number > 0

    @property
    def flags(self) -> dict[str, Any]:
        """The settings of `serve` that give this deployment."""
        flags: dict[str, Any] = {}
        for role, (number, shape) in self._asdict().items():
            flags |= {role: number, f"{role}_tp": shape.tp, f"{role}_dp": shape.dp}
        return flags | {"enable_expert_parallel": any(each.shape.shares_experts for each in self)}

    def samples(self) -> Iterator["Deployment"]:
        """Itself, and then ever fewer workers in nearly the same proportion."""
        prefill, decode = self
        for number in range(decode.number, 0, -1):
            exact = prefill.number * number / decode.number
            if abs(round(exact) - exact) <= _ROUNDING * exact:
                yield Deployment(
                    prefill._replace(number=round(exact)), decode._replace(number=number)
                )

    def __str__(self) -> str:
        return f"{self.prefill} + {self.decode}" if self.is_split else str(self.decode)


def can_pair(prefill: Parallelism, decode: Parallelism) -> bool:
    """`--enable-expert-parallel` applies to both roles, and changes nothing for a single rank."""
    return prefill.shares_experts == decode.shares_experts or 1 in (prefill.gpus, decode.gpus)
