"""Checks changes to the levers, with the same errors for HTTP, gRPC and the CLI."""

from typing import Any

import msgspec
from msgspec import structs

from relay_protocol.errors import InvalidRequestError, SettingsError
from relay_protocol.settings import (
    IN_LOCKSTEP,
    OWN_ENGINE_ONLY,
    PROPOSERS,
    Levers,
    Settings,
    checked_proposers,
)

_TYPES = {field.name: field.type for field in structs.fields(Levers)}
_ACCEPTED = {
    "watchdog": "true or false",
    "always_mixed": "true or false",
    "mixed_slice_tokens": "a whole number of tokens, or 0 for no cap",
    "itl_target": "a number of milliseconds above 0, and at most 1,000,000,000",
    "speculative": f"off, or any of {', '.join(PROPOSERS)}, with commas between them",
}


def changed_levers(settings: Settings, changes: dict[str, Any]) -> Levers:
    checked = {name: _checked(name, value, settings) for name, value in changes.items()}
    return structs.replace(settings.levers, **checked)


def usable_proposers(settings: Settings) -> list[str]:
    if not settings.runs_own_engine:
        return []
    has_draft_model = settings.worker.draft_model is not None
    unusable = {"draft": not has_draft_model, "self": settings.model.may_keep_step}
    return [name for name in PROPOSERS if not unusable.get(name)]


def bad_value_message(name: str, value: object) -> str:
    """Say that a lever cannot take `value`, and what it can take."""
    shown = "empty" if value == "" else f"{value!r:.80}"
    return f"{name.replace('_', '-')} cannot be {shown}: use {_ACCEPTED[name]}"


def _checked(name: str, value: object, settings: Settings) -> Any:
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
    wants_draft = name == "speculative" and "draft" in typed.split(",")
    if wants_draft and settings.worker.draft_model is None:
        message = "speculative cannot use draft: this cluster was started without --draft-model"
        raise InvalidRequestError(message, name)
    if name == "speculative" and "self" in typed.split(",") and settings.model.may_keep_step:
        raise InvalidRequestError(f"speculative self {IN_LOCKSTEP}", name)
    return typed
