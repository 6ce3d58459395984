"""Conditional disaggregation: whether the previewed decode worker prefills a prompt itself."""

from enum import StrEnum

from relay_protocol.settings import ModelSettings
from relay_protocol.views import Candidate
from router.workers.registry import WorkerInfo


class Reason(StrEnum):
    NO_PREFILL_WORKER = "no_prefill_worker"
    ALWAYS = "disagg_always"
    NEVER = "disagg_never"
    PREFILL_PINNED = "prefill_worker_pinned"
    NOT_KV_ROUTED = "decode_not_kv_routed"
    DECLINED = "bypass_declined_by_policy"
    GATE_DISABLED = "bypass_allowed_decode_gate_disabled"
    BUSY_UNKNOWN = "bypass_denied_decode_busy_unknown"
    BUSY = "bypass_denied_decode_busy"
    NOT_BUSY = "bypass_allowed_decode_not_busy"
    PREFILL_FAILED = "remote_prefill_failed"
    DECODE_LOST = "decode_worker_lost"
    ROUTER_LOST = "router_lost"
    STEP_FAILED = "decode_step_failed"
    DRAINED = "worker_drained"
    PREEMPTED = "remote_prefill_preempted"
    RETRIED = "remote_prefill_retried"
    REPRICED = "queued_prompt_repriced"
    HANDED_OVER = "remote_prefill_handed_over_early"
    PREFILL_RESTING = "prefill_resting"
    LINK_FAILED = "link_failed_self_check"
    CANNOT_RECEIVE = "decode_cannot_receive_kv"


REMOTE = frozenset(
    (
        Reason.ALWAYS,
        Reason.PREFILL_PINNED,
        Reason.NOT_KV_ROUTED,
        Reason.DECLINED,
        Reason.BUSY_UNKNOWN,
        Reason.BUSY,
    )
)


def forced(
    settings: ModelSettings, has_prefill: bool, has_remote_plan: bool, prefill_pinned: bool
) -> Reason | None:
    """The reason for the path in the cases that leave no choice, or None if the policy decides."""
    if settings.disagg == "never":
        return Reason.NEVER
    if not has_prefill:
        return Reason.NO_PREFILL_WORKER
    if not has_remote_plan:
        return Reason.PREFILL_RESTING
    if settings.disagg == "always":
        return Reason.ALWAYS
    if prefill_pinned:
        return Reason.PREFILL_PINNED
    return Reason.NOT_KV_ROUTED if settings.routing == "round-robin" else None


def decide(settings: ModelSettings, wants_bypass: bool, decode: Candidate) -> Reason:
    """Apply `--decode-busy-threshold`, which can overrule a policy that wants a bypass."""
    if not wants_bypass:
        return Reason.DECLINED
    if settings.decode_busy_threshold is None:
        return Reason.GATE_DISABLED
    if not decode.capacity_blocks:
        return Reason.BUSY_UNKNOWN
    busy = decode.active_blocks > settings.decode_busy_threshold * decode.capacity_blocks
    return Reason.BUSY if busy else Reason.NOT_BUSY


def wants_bypass(settings: ModelSettings, prompt: int, cached: int, prefill_busy: bool) -> bool:
    """The decision of the threshold policy that `--disagg` names."""
    short = is_short(settings, prompt, cached)
    match settings.disagg:
        case "isl-bounding":
            return short
        case "prefill-load":
            return prefill_busy
        case _:
            return short or prefill_busy


def is_short(settings: ModelSettings, prompt: int, cached: int) -> bool:
    new = prompt - min(cached, prompt)
    return new < settings.bypass_tokens and new / max(prompt, 1) < settings.bypass_ratio


def is_prefill_busy(settings: ModelSettings, prefill: WorkerInfo, booked_tokens: int) -> bool:
    steps = settings.prefill_busy_threshold
    return steps is not None and booked_tokens > steps * prefill.hello.limits.max_prefill_tokens
