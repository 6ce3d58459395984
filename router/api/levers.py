"""Checks changes to the levers, with the same errors for HTTP, gRPC and the CLI."""

from typing import Any

import msgspec
from msgspec import structs

from relay_protocol.errors import InvalidRequestError, SettingsError
from relay_protocol.settings import (
    IN_LOCKSTEP,
    OWN_ENGINE_ONLY,
    PROPOSERS,
    TRAINED_DRAFTERS,
    Levers,
    Settings,
    checked_proposers,
)
from router.serving.pools import Pool

_TYPES = {field.name: field.type for field in structs.fields(Levers)}
_ACCEPTED = {
    "watchdog": "true or false",
    "always_mixed": "true or false",
    "mixed_slice_tokens": "a whole number of tokens, or 0 for no cap",
    "itl_target": "a number of milliseconds above 0, and at most 1,000,000,000",
    "speculative": f"off, or any of {', '.join(PROPOSERS)}, with commas between them",
}


def changed_levers(pool: Pool, changes: dict[str, Any]) -> Levers:
    checked = {name: _checked(name, value, pool) for name, value in changes.items()}
    return structs.replace(pool.router.settings.levers, **checked)


def usable_proposers(pool: Pool) -> list[str]:
    if not pool.spec.settings.runs_own_engine:
        return []
    return [name for name in PROPOSERS if not _why_unusable(name, pool.spec.settings)]


def bad_value_message(name: str, value: object) -> str:
    """Say that a lever cannot take `value`, and what it can take."""
    shown = "empty" if value == "" else f"{value!r:.80}"
    return f"{name.replace('_', '-')} cannot be {shown}: use {_ACCEPTED[name]}"


def _checked(name: str, value: object, pool: Pool) -> Any:
    settings = pool.router.settings
    if name not in _TYPES:
        message = f"there is no lever named {name!r:.80}: use {', '.join(_TYPES)}"
        raise InvalidRequestError(message)
    try:
        typed = msgspec.convert(value, _TYPES[name])
        if name == "speculative":
            typed = checked_proposers(typed, has_draft_model=True)
    except (msgspec.ValidationError, SettingsError):
        raise InvalidRequestError(bad_value_message(name, value), name) from None
    is_changed = typed != getattr(settings.levers, name)
    if is_changed and name in OWN_ENGINE_ONLY and not settings.runs_own_engine:
        message = f"{name.replace('_', '-')} needs kvrelay's own engine, which no worker here runs"
        raise InvalidRequestError(message, name)
    for proposer in typed.split(",") if name == "speculative" else ():
        if reason := _why_unusable(proposer, pool.spec.settings):
            raise InvalidRequestError(reason, name)
    return typed


def _why_unusable(proposer: str, started: Settings) -> str | None:
    """`started` has the settings that the workers load their models by, before any lever moved."""
    worker, refusal = started.worker, f"speculative cannot use {proposer}"
    if proposer == "self" and started.model.may_keep_step:
        return f"speculative self {IN_LOCKSTEP}"
    if proposer == "draft" and worker.draft_model is None:
        return f"{refusal}: this cluster was started without --draft-model"
    if proposer == "draft" and worker.trained_drafter == "dflash":
        return f"{refusal}: this cluster's --draft-model is for dflash"
    if proposer in TRAINED_DRAFTERS and proposer != worker.trained_drafter:
        return f"{refusal}: this cluster was started without --speculative {proposer}"
    return None
