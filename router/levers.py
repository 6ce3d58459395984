"""Changing levers, as both doors do."""

import logging
from typing import Any

from msgspec import structs

from relay_protocol.errors import InvalidRequestError, SettingsError
from relay_protocol.logs import fields
from relay_protocol.settings import Levers, checked_proposers
from router.checks import checked
from router.relay import Relay

log = logging.getLogger(__name__)


def pull_levers(relay: Relay, changes: dict[str, Any]) -> Levers:
    """All of `changes`, or an error and none of them."""
    settings = relay.core.settings
    levers = checked(structs.asdict(settings.levers) | changes, Levers)
    try:
        proposers = checked_proposers(levers.speculative, settings.draft_model is not None)
    except SettingsError as error:
        raise InvalidRequestError(str(error), "speculative") from None
    levers = structs.replace(levers, speculative=proposers)
    if levers != settings.levers:
        log.warning("levers have changed", extra=fields(**structs.asdict(levers)))
        relay.core.set_levers(levers)
        relay.flush()
    return levers
