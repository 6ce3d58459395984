"""Every setting of a cluster. Each field with a description is a flag and a config key."""

from collections import ChainMap
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, structs

from relay_protocol.errors import SettingsError


def _doc(text: str) -> Meta:
    return Meta(description=text)


MAX_WORKERS = 1024  # in a role
MAX_ROUTERS = 64
TRAINED_DRAFTERS = ("mtp", "dflash")
PROPOSERS = ("ngram", "prompt-lookup", "shared-lookup", "self", "draft", *TRAINED_DRAFTERS)
# These change how a real model computes, so nothing that simulates one can follow them.
NUMERIC_SETTINGS = ("quantization", "kv_cache_dtype", "deterministic")
# Other engines cannot follow these settings, so a cluster without kvrelay's own refuses them.
OWN_ENGINE_ONLY = (
    *("model_impl", "attention_backend", "state_slots", "prefill_dp", "decode_dp"),
    *NUMERIC_SETTINGS,
    *("scheduler", "always_mixed", "mixed_slice_tokens", "overlap", "two_phase_prefill"),
    *("speculative", "draft_model", "num_drafts", "adaptive_drafts", "shared_lookup_mib"),
    *("lora_modules", "enable_lora", "max_loras", "max_lora_rank"),
    *("swap_host_mib", "swap_disk_mib", "verify_transfers", "require_rdma"),
)
IN_LOCKSTEP = (
    "cannot go with --enable-expert-parallel over data-parallel ranks, which must all run the same"
    " passes through the model"
)

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
ModelImpl = Literal["auto", "native", "transformers"]
Ranks = Annotated[int, Meta(ge=1, le=64)]
Workers = Annotated[int, Meta(ge=1, le=2 * MAX_WORKERS)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Threshold = Annotated[float, Meta(ge=0, le=1e9)]
Amount = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Disagg = Literal["auto", "isl-bounding", "prefill-load", "isl-or-load", "always", "never"]


class Levers(Struct, frozen=True, kw_only=True):
    """The settings that can change while a cluster serves."""

    watchdog: bool
    always_mixed: bool
    mixed_slice_tokens: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    itl_target: Positive
    speculative: str


class ServerSettings(Struct, frozen=True, kw_only=True):
    """What the whole cluster shares, whichever model it serves."""

    host: Annotated[str, _doc("address of the HTTP and gRPC servers")] = "127.0.0.1"
    http_port: Annotated[Port, _doc("0 takes any free port")] = 8000
    grpc_port: Annotated[Port, _doc("0 takes any free port")] = 50051
    routers: Annotated[
        int, Meta(ge=1, le=MAX_ROUTERS), _doc("active routers; on one machine they share the ports")
    ] = 1
    api_key: Annotated[
        Annotated[str, Meta(pattern=r"\A[!-~]+( [!-~]+)*\Z")] | None,
        _doc("a bearer token with all rights, which callers must send; may be repeated"),
    ] = None
    api_keys: Annotated[
        str | None, _doc("a YAML or TOML file of named keys, with their roles and limits")
    ] = None
    tls_cert: Annotated[str | None, _doc("PEM certificate chain: both servers then use TLS")] = None
    tls_key: Annotated[str | None, _doc("PEM private key of that certificate")] = None
    allowed_origins: Annotated[
        str | None, _doc("comma-separated origins whose web pages may call the API, or *")
    ] = None
    allowed_media_domains: Annotated[
        str | None, _doc("hosts that images may be fetched from, each with an optional port")
    ] = None
    max_requests: Annotated[Count, _doc("requests queued or running; more are refused")] = 4096
    request_timeout: Annotated[Positive, _doc("seconds that a request may take")] = 300.0
    drain_timeout: Annotated[
        Threshold, _doc("seconds that a drain lets requests finish where they are")
    ] = 30.0

    # Ray and the network
    address: Annotated[
        str, _doc("which Ray: local starts a private one; auto or HOST:PORT joins one that runs")
    ] = "local"
    detach: Annotated[bool, _doc("return once it serves, and leave it running")] = False
    require_rdma: Annotated[bool, _doc("refuse to start if a link has fallen back to tcp")] = False

    # Logs, metrics and traces
    vllm_metrics: Annotated[bool, _doc("also export the metrics under vLLM's names")] = False
    log_level: Annotated[
        Literal["warning", "info", "debug"], _doc("info logs each request's route and end")
    ] = "warning"
    log_format: Annotated[Literal["text", "json"], _doc("of the lines on stderr")] = "text"
    otlp_endpoint: Annotated[
        Annotated[str, Meta(pattern=r"\Ahttps?://\S+\Z")] | None,
        _doc("send OpenTelemetry spans to this OTLP/HTTP collector"),
    ] = None

    @property
    def own_keys(self) -> list[str]:
        """Each `--api-key`."""
        return self.api_key.split() if self.api_key else []


class ModelSettings(Struct, frozen=True, kw_only=True):
    """Which model is served, by how many workers, and how its requests are routed."""

    name_or_path: Annotated[str, _doc("a Hugging Face model name, or a folder")] = field(
        name="model"
    )
    revision: Annotated[str | None, _doc("a branch, tag or commit of a Hugging Face model")] = None
    served_model_name: Annotated[
        str | None, _doc("the name that clients ask for; any more are aliases")
    ] = None
    aliases: Annotated[str | None, _doc("comma-separated: other names that it answers to")] = None
    lora_modules: Annotated[
        str | None, _doc("PEFT adapters as NAME=PATH, each of which clients ask for as a model")
    ] = None

    # Workers in each role
    prefill: Annotated[
        int,
        Meta(ge=0, le=MAX_WORKERS),
        _doc("prefill workers; 0 is aggregated serving, which a single GPU gets unless told"),
    ] = 1
    decode: Annotated[int, Meta(ge=0, le=MAX_WORKERS), _doc("decode workers")] = 1
    attach: Annotated[
        str | None,
        _doc("use the OpenAI-compatible server at this URL as a decode worker; may be repeated"),
    ] = None
    prefill_tp: Annotated[Ranks, _doc("a prefill worker's tensor-parallel size")] = 1
    decode_tp: Annotated[Ranks, _doc("a decode worker's tensor-parallel size")] = 1
    prefill_dp: Annotated[
        Ranks, _doc("a prefill worker's data-parallel ranks, each with its own KV pool")
    ] = 1
    decode_dp: Annotated[
        Ranks, _doc("a decode worker's data-parallel ranks, each with its own KV pool")
    ] = 1
    enable_expert_parallel: Annotated[
        bool, _doc("divide a model's experts among all of a worker's ranks")
    ] = False
    planner: Annotated[bool, _doc("follow the traffic: change roles, add and drain workers")] = (
        False
    )
    min_workers: Annotated[
        Workers | None, _doc("fewest in both roles together; for the planner, as many as at first")
    ] = None
    max_workers: Annotated[
        Workers | None, _doc("most in both roles together; for the planner, as many as at first")
    ] = None

    # Routing
    disagg: Annotated[Disagg, _doc("when decode prefills a prompt itself")] = "auto"
    routing: Annotated[Literal["auto", "kv", "round-robin"], _doc("how a worker is chosen")] = (
        "auto"
    )
    ttft_target: Annotated[
        Positive | None, _doc("wanted first-token time in ms; by default 5 times a prompt's own")
    ] = None
    bypass_tokens: Annotated[
        Count, _doc("isl-bounding: bypass when fewer tokens than this are uncached...")
    ] = 2048
    bypass_ratio: Annotated[Threshold, _doc("...and they are under this share of the prompt")] = 0.7
    prefill_busy_threshold: Annotated[
        Threshold | None, _doc("prefill is busy above this many steps of booked tokens")
    ] = None
    decode_busy_threshold: Annotated[
        Threshold | None, _doc("no bypass to a decode worker with more of its pool active")
    ] = None

    # Replies. A request's own option overrides each of the first four.
    thinking_budget: Annotated[Amount | None, _doc("most tokens that a model may think for")] = None
    watchdog: Annotated[bool, _doc("cut thinking or a reply short when it loops")] = False
    adaptive_sampling: Annotated[
        bool, _doc("sample cooler in tool calls and grammars, and warmer when output repeats")
    ] = False
    stop_at_new_turn: Annotated[bool, _doc("end a reply that opens another turn")] = False
    chat_template: Annotated[
        str | None, _doc("a Jinja file, or its text, to use in place of the model's template")
    ] = None
    tool_format: Annotated[
        Literal[
            "auto",
            "hermes",
            "llama3",
            "mistral",
            "mistral-args",
            "granite",
            "qwen3-coder",
            "glm45",
            "glm47",
            "deepseek-v3",
            "deepseek-v31",
            "kimi-k2",
            "harmony",
        ],
        _doc("how the model writes tool calls"),
    ] = "auto"

    # This is not a flag. It records that the user gave `prefill` or `decode`.
    counts_given: bool = False

    @property
    def name(self) -> str:
        return self.served_model_name or self.name_or_path

    @property
    def names(self) -> list[str]:
        return [self.name, *(self.aliases.split(",") if self.aliases else ())]

    @property
    def adapters(self) -> dict[str, str]:
        """The Hugging Face name or the folder of each adapter in `lora_modules`, by its name."""
        lines = self.lora_modules.split("\n") if self.lora_modules else []
        return {name: source for name, _, source in (line.partition("=") for line in lines)}

    @property
    def attached(self) -> dict[str, str]:
        """The URL of each attached server, by the name of its worker."""
        urls = self.attach.split(",") if self.attach else []
        return {f"attached-{index}": url for index, url in enumerate(urls)}

    @property
    def asks_for_split(self) -> bool:
        """Whether a setting calls for prefill workers, or for more than one worker."""
        return (
            self.counts_given
            or self.planner
            or self.ranks("prefill") > 1
            or self.disagg not in ("auto", "never")
            or max(self.min_workers or 1, self.max_workers or 1) > 1
        )

    @property
    def worker_bounds(self) -> tuple[int, int]:
        """The minimum and maximum number of workers, in both roles, leaving out attached ones."""
        total = self.prefill + self.decode
        fewest, most = (total, total) if self.planner or not total else (1, 2 * MAX_WORKERS)
        return self.min_workers or fewest, self.max_workers or most

    @property
    def can_change_roles(self) -> bool:
        """A worker's data-parallel ranks could not all change at the same moment."""
        return self.prefill_tp == self.decode_tp and self.prefill_dp == self.decode_dp == 1

    @property
    def most_ranks(self) -> int:
        """The ranks in a worker of the role that has more."""
        return max(self.ranks("prefill"), self.ranks("decode"))

    @property
    def may_keep_step(self) -> bool:
        """Whether a worker's data-parallel ranks share the experts, if the model has any."""
        return self.enable_expert_parallel and max(self.prefill_dp, self.decode_dp) > 1

    def tp(self, role: str) -> int:
        return self.prefill_tp if role == "prefill" else self.decode_tp

    def dp(self, role: str) -> int:
        return self.prefill_dp if role == "prefill" else self.decode_dp

    def ranks(self, role: str) -> int:
        """The processes in one worker."""
        return self.tp(role) * self.dp(role)

    def ranks_of(self, counts: tuple[int, int]) -> int:
        """The ranks in this many prefill and decode workers."""
        return counts[0] * self.ranks("prefill") + counts[1] * self.ranks("decode")


class WorkerSettings(Struct, frozen=True, kw_only=True):
    """How each worker runs the model. Engines and schedulers see only these settings."""

    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"], _doc("type of the weights and the KV")
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "fp8"] | None,
        _doc("quantize the weights as they load; a quantized checkpoint needs no flag"),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "int8"], _doc("type of the KV; auto is that of --dtype")
    ] = "auto"
    deterministic: Annotated[
        bool, _doc("the same tokens and logprobs, bit for bit, in any batch and on any path")
    ] = False
    max_model_len: Annotated[
        Count | None, _doc("longest prompt and output, in tokens; 8k is 8,000 and 8K is 8,192")
    ] = None
    load_format: Annotated[
        Literal["safetensors", "dummy"], _doc("dummy makes random weights, for benchmarks")
    ] = "safetensors"
    language_model_only: Annotated[bool, _doc("load no vision tower, and take no images")] = False
    mm_processor_kwargs: Annotated[
        str | None, _doc("a JSON object of options for the image processor, such as max_pixels")
    ] = None
    model_impl: Annotated[
        ModelImpl, _doc("whose model code runs; auto is native if the model has a native family")
    ] = "auto"
    attention_backend: Annotated[
        Literal["auto", "triton", "flash-attn", "flashinfer"],
        _doc("whose attention kernels a GPU runs; auto is triton"),
    ] = "auto"
    engine: Annotated[
        Literal["torch", "vllm", "simulated"],
        _doc("torch is kvrelay's own; simulated runs no model, and says so in each reply"),
    ] = "torch"
    engine_python: Annotated[
        str | None, _doc("the Python that has vLLM; by default that of the vllm on the PATH")
    ] = None
    engine_args: Annotated[str | None, _doc("more flags for `vllm serve`, in one string")] = None
    simulated_time_scale: Annotated[
        Threshold, _doc("multiplies the simulated engine's step times; 0 is no delay")
    ] = 1.0
    device: Annotated[Literal["auto", "cpu", "cuda"], _doc("auto takes GPUs if there are any")] = (
        "auto"
    )
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        _doc("cores for each rank; by default an equal share, and any that others leave idle"),
    ] = None
    block_size: Annotated[int, Meta(ge=1, le=1024), _doc("tokens in a KV block")] = 16
    kv_blocks: Annotated[
        Count | None, _doc("KV blocks a worker; by default what the GPU has free, or 512 MiB")
    ] = None
    state_slots: Annotated[
        Annotated[int, Meta(ge=2, le=2**20)] | None,
        _doc("recurrent states a worker, running or cached; by default as many as fit"),
    ] = None
    gpu_memory_utilization: Annotated[
        float,
        Meta(gt=0, le=1),
        _doc("fraction of each GPU's memory to use, divided among the workers that share it"),
    ] = 1.0
    enforce_eager: Annotated[bool, _doc("capture no CUDA graphs, which is slower")] = False

    # LoRA adapters
    enable_lora: Annotated[
        bool, _doc("keep GPU memory for adapters that are loaded later; --lora-modules does too")
    ] = False
    max_loras: Annotated[
        Annotated[int, Meta(ge=1, le=256)], _doc("adapters that a worker holds at once")
    ] = 8
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=512)], _doc("the highest rank that an adapter may have")
    ] = 64

    # KV transfers
    nixl_backend: Annotated[str, _doc("the NIXL plug-in that moves blocks")] = "UCX"
    net_devices: Annotated[
        str | None, _doc("comma-separated: a network device for each GPU of a machine, in order")
    ] = None
    verify_transfers: Annotated[
        bool, _doc("checksum KV blocks at both ends, and recompute any that differ")
    ] = False

    # Scheduling
    scheduler: Annotated[
        Literal["slai", "fifo"], _doc("slai slices prefill to keep token gaps on target")
    ] = "slai"
    itl_target: Annotated[Positive, _doc("wanted gap between tokens, in ms")] = 100.0
    always_mixed: Annotated[bool, _doc("fuse a prefill slice even when slai would wait")] = False
    mixed_slice_tokens: Annotated[
        int, Meta(ge=0, le=2**63 - 1), _doc("most prefill tokens fused with decodes; 0 sets no cap")
    ] = 0
    two_phase_prefill: Annotated[
        bool, _doc("with nothing decoding, recurrent layers take a long prompt in one piece")
    ] = False
    max_batch_size: Annotated[Count | None, _doc("sequences a step: 256 on GPU, 64 on CPU")] = None
    max_prefill_tokens: Annotated[
        Count | None, _doc("prompt tokens a step: 8192 on GPU, 512 on CPU")
    ] = None
    max_batch_tokens: Annotated[Count | None, _doc("all tokens a step: the sum of those two")] = (
        None
    )
    overlap: Annotated[
        bool | None, _doc("launch a step before the last one's tokens are read: on for GPUs")
    ] = None

    # Speculative decoding
    speculative: Annotated[
        str, _doc(f"off, or proposers to try in order, comma-separated: {', '.join(PROPOSERS)}")
    ] = "off"
    draft_model: Annotated[
        str | None, _doc("a smaller model with the same vocabulary, or a drafter for dflash")
    ] = None
    num_drafts: Annotated[
        int, Meta(ge=1, le=16), _doc("most tokens that self, draft and mtp propose for a step")
    ] = 4
    adaptive_drafts: Annotated[bool, _doc("verify only drafts that should save time")] = True
    shared_lookup_mib: Annotated[
        int, Meta(ge=1, le=2**14), _doc("of finished replies that each worker keeps to copy from")
    ] = 16

    # Swap
    swap_host_mib: Annotated[Amount, _doc("host memory a worker, for evicted KV blocks")] = 0
    swap_disk_mib: Annotated[Amount, _doc("disk a worker, for those that leave host memory")] = 0
    swap_dir: Annotated[str | None, _doc("where on disk; by default the temporary folder")] = None

    # Failure detection
    worker_timeout: Annotated[
        Annotated[float, Meta(ge=1, le=3600)],
        _doc("seconds of silence after which a worker or a transfer is given up"),
    ] = 5.0
    step_timeout: Annotated[
        Annotated[float, Meta(ge=1, le=1e9)], _doc("seconds after which a step counts as hung")
    ] = 120.0

    @property
    def joining_timeout(self) -> float:
        """The seconds that a worker may take to start, which can include a download."""
        return 15 * self.step_timeout

    @property
    def has_swap(self) -> bool:
        return bool(self.swap_host_mib or self.swap_disk_mib)

    @property
    def proposers(self) -> list[str]:
        return [] if self.speculative == "off" else self.speculative.split(",")

    @property
    def trained_drafter(self) -> str | None:
        """In the settings that a worker starts with, this is the one that it loads."""
        return next((name for name in self.proposers if name in TRAINED_DRAFTERS), None)

    def with_levers(self, levers: Levers) -> "WorkerSettings":
        changes = {
            key: value for key, value in structs.asdict(levers).items() if hasattr(self, key)
        }
        return structs.replace(self, **changes)


_PARTS = ModelSettings, WorkerSettings, ServerSettings
FIELDS = {each.encode_name: each for part in _PARTS for each in structs.fields(part)}


class Settings(Struct, frozen=True):
    """All three parts. Flags and config files name their fields in one flat list, `FIELDS`."""

    model: ModelSettings
    worker: WorkerSettings
    server: ServerSettings

    @classmethod
    def from_flat(cls, **values: Any) -> "Settings":
        if unknown := values.keys() - FIELDS.keys():
            raise TypeError(f"there are no settings named {sorted(unknown)}")
        given = {FIELDS[key].name: value for key, value in values.items()}
        parts: list[Any] = [
            part(**{name: given[name] for name in given.keys() & part.__struct_fields__})
            for part in _PARTS
        ]
        return cls(*parts)

    def flat(self) -> dict[str, Any]:
        values = ChainMap(*map(structs.asdict, structs.astuple(self)))
        return {key: values[each.name] for key, each in FIELDS.items()}

    def replace(self, **changes: Any) -> "Settings":
        return self.from_flat(**self.flat() | changes)

    @property
    def runs_own_engine(self) -> bool:
        """Whether any worker is kvrelay's own, and not an adapter for another engine."""
        return self.worker.engine != "vllm" and self.model.decode > 0

    @property
    def levers(self) -> Levers:
        values = self.flat()
        return Levers(**{name: values[name] for name in Levers.__struct_fields__})

    def with_levers(self, levers: Levers) -> "Settings":
        return self.replace(**structs.asdict(levers))


def checked_proposers(text: str, has_draft_model: bool) -> str:
    """Check a value of `speculative`, and return its standard spelling."""
    names = list(dict.fromkeys(text.lower().replace("_", "-").replace(",", " ").split()))
    if names != ["off"] and not (names and set(names) <= set(PROPOSERS)):
        raise SettingsError(
            f"--speculative cannot be {text!r:.80}: use off, or any of {', '.join(PROPOSERS)}"
        )
    for name in ("draft", "dflash"):
        if name in names and not has_draft_model:
            raise SettingsError(f"--speculative {name} needs a cluster started with --draft-model")
    return ",".join(names)


class StepLimits(Struct, frozen=True):
    """How much one step may hold, once the device is known."""

    max_batch_size: int
    max_prefill_tokens: int
    max_batch_tokens: int

    @classmethod
    def of(cls, settings: WorkerSettings, gpu: bool) -> "StepLimits":
        rows = settings.max_batch_size or (256 if gpu else 64)
        prefill = settings.max_prefill_tokens or (8192 if gpu else 512)
        total = settings.max_batch_tokens or rows + prefill
        return cls(min(rows, total), min(prefill, total), total)

    def state_slots(self, budget: int, state_bytes: int) -> int:
        """As many states as fit `budget` bytes: at least two, and up to four for each sequence."""
        return state_bytes and max(2, min(4 * self.max_batch_size, budget // state_bytes))

    def within(self, state_slots: int) -> "StepLimits":
        """Running sequences get half of the state slots, if any. The rest are for checkpoints."""
        rows = min(self.max_batch_size, state_slots // 2 or self.max_batch_size)
        return structs.replace(self, max_batch_size=rows)
