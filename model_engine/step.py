"""The interface between a scheduler and an engine. It imports no tensors, so cores can use it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct, structs

from kv_cache.state_table import RowState
from relay_protocol.guidance import SamplingConstraint
from relay_protocol.messages import KvFormat
from relay_protocol.requests import Adapter, Image, Logprobs, SamplingParams
from relay_protocol.settings import StepLimits
from relay_protocol.step_time import StepWork
from relay_protocol.views import ExpertLoad, SelfCheck

if TYPE_CHECKING:
    import torch

    from model_engine.offload import OffloadStore


class Row(Struct, gc=False):
    """Compute `tokens[start:stop]`, given the KV of `tokens[:start]`.

    A prompt chunk, a decode and a recompute are all rows. The two lists are the sequence's own,
    and an engine knows the sequence by them. It reads only what they have gained since its last
    step, so a list must be replaced to make any change but an append.

    Each layer stores a whole step's KV before it attends, so a row may follow on from another of
    the same step. That is how drafts are verified: as further decode rows, which graphs can replay.
    """

    tokens: list[int]  # the prompt and the output so far
    start: int
    stop: int
    blocks: list[int]  # It covers `stop` tokens or more. Several paged groups take turns in it.
    prompt_length: int
    sampling: SamplingParams
    choices: tuple[int, ...]  # The token at position `stop` is sampled once for each.
    # Set if a decode row's token is still in flight, and so not in `tokens`. It is that token's
    # index among the last step's samples.
    feed: int | None = None
    scored: bool = False  # report logprobs of tokens[start + 1 : min(stop + 1, prompt_length)]
    constraint: SamplingConstraint | None = None
    own_tokens: list[int] | None = None  # the sequence's own list, if `tokens` is that plus drafts
    state: RowState | None = None  # An earlier row of the step may write its source.
    adapter: int = 0  # the key of a loaded LoRA adapter, or 0 for none
    images: Sequence[Image] = ()  # all of the prompt's
    features: "Mapping[int, torch.Tensor] | None" = None  # by key, for the images that it computes

    def in_chunks(self, size: int) -> list["Row"]:
        """A row with a state, as consecutive rows. Only the last one samples."""
        assert self.state is not None
        rows, (source, writes) = [], self.state
        for start in range(self.start, self.stop, size):
            stop = min(start + size, self.stop)
            slots = {at: slot for at, slot in writes if start < at <= stop}
            slots.setdefault(stop, writes[-1][1])
            state, source = RowState(source, list(slots.items())), slots[stop]
            choices = self.choices if stop == self.stop else ()
            rows.append(structs.replace(self, start=start, stop=stop, choices=choices, state=state))
        return rows


class PagedStep(Struct, frozen=True):
    """Some stages of the forward pass of a step's only row, whose older blocks are in the swap.

    The step that starts at stage 0 begins the pass, and only the one with the last stage samples.
    """

    pages: list[int]  # of the full blocks before the row. Groups of full attention take turns.
    resident: int  # The row's `blocks` are valid from this index on, in those groups.
    start: int
    stop: int


class Step(Struct):
    rows: list[Row]  # prefill rows first, then decode rows with one token and one sample each
    num_extends: int
    copies: list[tuple[int, int]] = []  # (source, destination) blocks, copied before any row runs
    shallow: bool = False  # A self-draft runs only the `shallow_layers`. Its KV is overwritten.
    # Some rows get their `constraint` only when the step before has been read. The engine starts
    # the forward pass, and puts off sampling until its next launch, or until this step is read.
    defers_draws: bool = False
    # If set, the one row is a long prompt, and all but the recurrences run in chunks of this size.
    two_phase_chunk: int = 0
    # If set, only the trained drafter runs, and this counts its passes since the model's last step.
    # Each row is a decode row whose sample is a draft. No step may be unread.
    drafter_pass: int = 0
    paging: PagedStep | None = None

    @property
    def work(self) -> StepWork:
        decodes = self.rows[self.num_extends :]
        work = StepWork(len(decodes), sum(row.start for row in decodes))
        for row in self.rows[: self.num_extends]:
            work = work.with_chunk(row.start, row.stop - row.start)
        return work


class StepResult(Struct):
    tokens: list[int]  # the samples, in row order and then in choice order
    logprobs: dict[int, Logprobs] = {}  # by sample, for rows that ask for them
    scores: dict[int, list[Logprobs]] = {}  # by row, for scored rows
    entropies: dict[int, float] = {}  # by sample, in nats, for rows that ask for them
    read_damaged_page: bool = False  # Nothing that the paged row has computed can be used.
    # By sample, in a drafter's pass: the highest probability that it gave to any token.
    confidences: list[float] = []
    core_multiple: float = 1.0  # the cores that it ran on, over the rank's own


class EngineLostError(Exception):
    """No later step can run, so the worker must end."""


class LaunchedStep(Protocol):
    def result(self) -> StepResult:
        """Wait until the device has finished this step, its KV writes included."""


class RankResources(Struct, frozen=True):
    """A rank's share of its machine."""

    gpu: int | None = None  # the CUDA device; None is the CPU
    gpu_share: float = 1.0  # of that device's memory
    threads: int = 1
    max_threads: int = 0  # with the cores that other ranks leave idle. 0 borrows and lends none.
    cluster: str = ""  # Ranks on one machine that have the same name here share their weights.


class Drafter(Protocol):
    """A trained drafter. It keeps its KV up to date in every step of the served model."""

    name: str  # as in --speculative
    # If set, its first pass can draft this many positions, counting the last known token's. If
    # not, each pass drafts one token, which the next one reads.
    block_size: int

    def can_draft(self, blocks: list[int], start: int) -> bool:
        """Whether a first pass may have a row with these blocks, and this start."""


class PageReader(Protocol):
    """The part of an engine that runs paged rows."""

    stages: int

    def read_from(self, store: "OffloadStore") -> None: ...


class Engine(Protocol):
    """Runs steps in the order launched. At most two are ever unread."""

    pool: "torch.Tensor"  # contiguous, and block-major
    states: "torch.Tensor"  # the same, by state slot. A model with no recurrent state has none.
    format: KvFormat
    kv_heads: int  # This and `state_heads` count all ranks together.
    state_heads: int
    limits: StepLimits
    max_context: int
    self_check: SelfCheck

    @property
    def drafter(self) -> Drafter | None: ...

    @property
    def paging(self) -> PageReader | None: ...

    def launch(self, step: Step) -> LaunchedStep: ...

    def load_adapter(self, adapter: Adapter, evicted: int | None = None) -> None:
        """Drop the adapter whose key is `evicted`, and load another. Steps may run meanwhile."""

    def expert_load(self) -> ExpertLoad | None:
        """The load on its experts since it started, under expert parallelism."""


# It turns an image's file into its features: [placeholder, hidden].
EncodeImage = Callable[[bytes], "torch.Tensor"]


def shallow_layers(layers: int) -> list[int]:
    """The layers of a self-draft: the first two, the last two, and every other one between."""
    return [i for i in range(layers) if i < 2 or i >= layers - 2 or i % 2]


def padded_rows(rows: int) -> int:
    """The batch size that `rows` decodes run at: 1, 2, 4, 8, then multiples of 8."""
    return rows if rows <= 2 else 4 if rows <= 4 else -(-rows // 8) * 8
