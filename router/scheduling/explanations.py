"""The sentence in a receipt that says why a request took its path."""

from relay_protocol.settings import ModelSettings
from relay_protocol.views import Candidate
from router.scheduling.disagg import Reason, is_prefill_busy, is_short
from router.scheduling.prefix_index import HashedPrompt
from router.workers.registry import WorkerInfo

FORCED = {
    Reason.ALWAYS: "--disagg is always",
    Reason.NEVER: "--disagg is never",
    Reason.NO_PREFILL_WORKER: "no prefill worker is serving",
    Reason.PREFILL_PINNED: "the request names its prefill worker",
    Reason.NOT_KV_ROUTED: "--routing round-robin sends every prompt to a prefill worker",
    Reason.PREFILL_RESTING: "every prefill worker, or its link, is resting after repeated failures",
}
_RETRIES = {
    Reason.PREFILL_FAILED: "retried after the prefill or the transfer failed on {}",
    Reason.DECODE_LOST: "moved after {} was lost",
    Reason.ROUTER_LOST: "continued after the caller lost another router",
    Reason.STEP_FAILED: "retried after a step failed on {}",
    Reason.PREEMPTED: "routed again after a more urgent request took its place on {}",
    Reason.DRAINED: "moved because {} was drained",
    Reason.REPRICED: "routed again, as it would have waited longer on {}",
}


def of_retry(reason: Reason, failed: WorkerInfo | None) -> str:
    return _RETRIES[reason].format(failed and failed.name)


def of_handover(decode: WorkerInfo, prompt: HashedPrompt, boundary: int) -> str:
    tokens = prompt.length - boundary * prompt.block_size
    return f", if {decode.name} computes the last {tokens} tokens"


def of_failed_link(prefill: WorkerInfo, decode: WorkerInfo, fault: str) -> str:
    return f"the link from {prefill.name} to {decode.name} failed its self-check: {fault}"


def of_no_handoff(decode: WorkerInfo) -> str:
    return f"{decode.name} runs {decode.capabilities.engine}, which takes no KV from prefill"


def of_decode_gate(reason: Reason, settings: ModelSettings, decode: Candidate) -> str | None:
    """Why `--decode-busy-threshold` overruled a bypass, or None if it did not."""
    if reason is Reason.BUSY:
        return (
            f"{decode.worker} would have {decode.active_blocks} of its {decode.capacity_blocks}"
            f" blocks active, over --decode-busy-threshold {settings.decode_busy_threshold:g}"
        )
    if reason is Reason.BUSY_UNKNOWN:
        return f"--decode-busy-threshold is set, and {decode.worker} has not reported its load yet"
    return None


def of_costs(local_ms: float, remote_ms: float, is_local: bool) -> str:
    if is_local:
        return f"predicted {local_ms:.1f} ms against {remote_ms:.1f} ms remote"
    return f"predicted {remote_ms:.1f} ms against {local_ms:.1f} ms local"


def of_thresholds(
    settings: ModelSettings, prompt: int, decode: Candidate, prefill: WorkerInfo, booked: int
) -> str:
    """The tests that a threshold policy made, in the order that it made them."""
    findings = []
    if settings.disagg != "prefill-load":
        new = prompt - min(decode.cached_tokens, prompt)
        uncached = f"{new} of {prompt} prompt tokens are uncached on {decode.worker}"
        tokens = f"--bypass-tokens {settings.bypass_tokens}"
        ratio = f"--bypass-ratio {settings.bypass_ratio:g}"
        if is_short(settings, prompt, decode.cached_tokens):
            return f"{uncached}, under {tokens} and {ratio}"
        findings.append(
            f"{uncached}, not under {ratio if new < settings.bypass_tokens else tokens}"
        )
    if settings.disagg != "isl-bounding":
        findings.append(_prefill_load(settings, prefill, booked))
    return "; ".join(findings)


def _prefill_load(settings: ModelSettings, prefill: WorkerInfo, booked: int) -> str:
    if settings.prefill_busy_threshold is None:
        return "--prefill-busy-threshold is not set, so prefill never counts as busy"
    busy = is_prefill_busy(settings, prefill, booked)
    return (
        f"{prefill.name} has {booked} tokens booked,"
        f" {'over' if busy else 'within'} --prefill-busy-threshold"
        f" {settings.prefill_busy_threshold:g} (in steps of"
        f" {prefill.hello.limits.max_prefill_tokens} tokens)"
    )
