"""A request once it is tokens, and what comes back for it."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from relay_protocol.guidance import GuidedParams

Path = Literal["local", "remote"]


class FinishReason(StrEnum):
    MAX_TOKENS = "max_tokens"
    EOS = "eos"
    STOP = "stop"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    ERROR = "error"
    LOOP = "loop"  # the watchdog found the reply repeating itself


class SamplingParams(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How tokens are chosen, and when they stop. The API server has checked every value.

    With the prompt and any guidance, this fully determines the output.
    """

    max_tokens: int
    seed: int = 0  # unsigned, 64 bits
    n: int = 1
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # This and the next count output tokens only.
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # This counts the prompt too.
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0  # no ending token can be drawn until there are this many
    eos_token_ids: frozenset[int] = frozenset()  # empty under ignore_eos
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many alternatives to report; None reports nothing
    prompt_logprobs: int | None = None

    def finish_reason(self, token: int, generated: int) -> FinishReason | None:
        """Why a choice ends with `token` as its `generated`-th output, if it does."""
        if token in self.eos_token_ids:
            return FinishReason.EOS
        if token in self.stop_token_ids:
            return FinishReason.STOP
        return FinishReason.MAX_TOKENS if generated >= self.max_tokens else None


class Adapter(Struct, frozen=True):
    """A LoRA adapter that has been checked against the model."""

    name: str
    source: str  # a folder, or a Hugging Face name
    commit: str | None
    key: int  # a hash of its files
    size: int  # in bytes


def revision_with(adapter: Adapter | None, revision: str) -> str:
    """Names a model's weights together with an adapter's."""
    return f"{revision}+{adapter.key >> 16:012x}" if adapter else revision


class Image(Struct, frozen=True):
    """An image's place in a prompt. Its features replace the embeddings of its placeholders."""

    key: int  # a salted hash of its file
    runs: list[tuple[int, int]]  # (start, stop) of each run of placeholder tokens
    grid: tuple[int, int] | None = None  # its rows and columns, if the model's RoPE follows them
    is_bidirectional: bool = False  # The tokens of a run all attend to each other.

    @property
    def start(self) -> int:
        return self.runs[0][0]

    @property
    def stop(self) -> int:
        return self.runs[-1][1]

    @property
    def tokens(self) -> int:
        return sum(stop - start for start, stop in self.runs)


class Request(Struct, frozen=True, omit_defaults=True):
    id: str
    prompt: Sequence[int]  # an array in the router, where a list would take ten times the memory
    sampling: SamplingParams
    cache_salt: str = ""  # requests with different salts share no KV
    priority: int = 0  # lower is served first
    guidance: GuidedParams | None = None
    tenant: str = ""  # the name of the caller's key, if the cluster has a file of keys
    adapter: Adapter | None = None
    images: Sequence[Image] = ()  # in the prompt's order
    image_files: dict[int, bytes] = {}  # by key

    @property
    def adapter_key(self) -> int:
        """0 stands for the base model."""
        return self.adapter.key if self.adapter else 0

    def uses(self, option: str) -> bool:
        """Whether the caller has set this option, which is one that some engines lack."""
        match option:
            case "logprobs" | "prompt_logprobs":
                return getattr(self.sampling, option) is not None
            case "cache_salt" | "priority" | "adapter" | "images":
                return bool(getattr(self, option))
            case "adaptive_sampling":
                return self.guidance is not None and self.guidance.adaptive
            case _:
                return bool(getattr(self.sampling, option))


class Placement(Struct, frozen=True):
    """A caller's constraints on where a request runs."""

    prefill_worker: str | None = None
    decode_worker: str | None = None
    reservation: str | None = None


class Resumption(Struct, frozen=True):
    """What a caller already has of a reply, from a router that it has lost."""

    outputs: dict[int, list[int]]  # the tokens of every choice
    finished: frozenset[int] = frozenset()  # choices
    confident_run: dict[int, int] = {}  # `Token.confident_run` of each choice's last token


class Logprobs(Struct, frozen=True, array_like=True):
    """One position of the model's own distribution, before penalties and temperature."""

    logprob: float  # of the actual token
    top: list[tuple[int, float]]  # (token, logprob), likeliest first


class Token(Struct, array_like=True, gc=False):
    attempt: int  # Clients never see this id.
    choice: int
    id: int
    finish: FinishReason | None = None  # set on a choice's last token
    logprobs: Logprobs | None = None
    confident_run: int = 0  # low-entropy samples in a row, kept for adaptive sampling


class Receipt(Struct, kw_only=True):
    """Where a request ran, and why."""

    path: Path
    reason: str
    prefill_worker: str | None
    decode_worker: str
    blocks_transferred: int = 0
    migrations: int = 0  # times it moved to another worker after a failure
    cached_tokens: int = 0  # prompt tokens that no worker had to compute
    simulated: bool = False  # no model ran: the tokens mean nothing
    prefix_source: str | None = None  # the worker that a cached prefix was fetched from
    blocks_fetched: int = 0
    local_cost_ms: float | None = None  # predicted, for the best plan on each path
    remote_cost_ms: float | None = None
    predicted_ttft_ms: float | None = None  # from routing to the first token
    ttft_ms: float | None = None  # the measured value
    transport: str | None = None  # what carried its blocks
    explanation: str = ""  # the decision as a sentence, with its two costs
    queue_ms: float | None = None  # the wait before a worker began to compute the prompt
    model: str = ""
    revision: str = ""  # of the weights that made every token
    adapter: str | None = None
    prefill_dp_rank: int | None = None
    decode_dp_rank: int = 0
