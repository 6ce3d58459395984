"""How long steps and KV writes take, as linear models. Workers fit them as they run."""

from typing import NamedTuple

from msgspec import Struct

SLOWDOWN = 5  # The default first-token target is this many times a prompt's time when idle.
MIN_CHUNK_SHARE = 1 / 32  # of a step's prompt tokens. `Pace.max_step` never cuts a step shorter.
RESUME_SECONDS = 0.5  # A step may spend this long recomputing requests that a fault interrupted.
# An unmeasured link is assumed to carry this many bytes a second. A slow one would never be tried.
OPTIMISTIC_BANDWIDTH = 4e10
SWAP_SPEEDS = {"host": 8e9, "disk": 1e9}  # bytes a second: assumed, and not measured


class StepWork(NamedTuple):
    """What a step's time depends on."""

    rows: int = 0  # decode rows
    context: int = 0  # tokens whose KV is read
    tokens: int = 0  # prefill tokens, which set the cost of the matrix products
    pairs: int = 0  # query-key pairs in prefill, which set the cost of attention

    def with_chunk(self, start: int, length: int) -> "StepWork":
        return StepWork(
            self.rows,
            self.context + start + length,
            self.tokens + length,
            self.pairs + length * (start + length // 2),
        )


LONE_STEP = StepWork(rows=1, context=256)  # one request decodes on a worker that has no other


class StepTime(Struct, frozen=True):
    """The seconds that every step takes, and that each unit of `StepWork` adds."""

    base: float
    per_row: float
    per_context: float
    per_token: float
    per_pair: float

    def predict(self, work: StepWork) -> float:
        rows, context, tokens, pairs = work
        decoding = self.base + self.per_row * rows + self.per_context * context
        return decoding + self.per_token * tokens + self.per_pair * pairs

    def arithmetic(self, start: int, stop: int) -> float:
        """The seconds that a prompt's tokens from `start` to `stop` add to other steps."""
        return (stop - start) * (self.per_token + self.per_pair * (start + stop) / 2)

    def prefill(self, start: int, stop: int, chunk: int) -> float:
        """The seconds that those tokens take in steps of their own."""
        steps = -(-(stop - start) // chunk)
        return self.arithmetic(start, stop) + steps * (self.base + self.per_context * stop)


# A worker assumes these until it has run. Later they only fill in terms that its steps leave open.
# The first is calculated for an 8B model on an H100, and was not measured.
TYPICAL_ON_GPU = StepTime(6.7e-3, 2.9e-5, 5.8e-8, 2.7e-5, 1e-9)
TYPICAL_ON_CPU = StepTime(1e-2, 3e-4, 1e-6, 6e-4, 3e-7)


class MeasuredSpeeds(Struct, frozen=True):
    """What a worker has measured about itself."""

    step: StepTime
    link_bytes_per_second: float  # of its KV writes, to all receivers together
    usual_step: StepTime | None = None  # a longer average, which a quiet spell changes little
    # A worker that has borrowed idle cores also gives its usual step without them, and the most
    # cores that it has had, as a multiple of its own.
    own_cores_step: StepTime | None = None
    core_multiple: float = 1.0
