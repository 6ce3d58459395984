"""The file that holds what real workers have measured about themselves."""

from pathlib import Path

import msgspec
from msgspec import Struct, structs

from load_test.report.files import read_versioned
from relay_protocol.errors import SettingsError
from relay_protocol.views import Profile

_VERSION = 1
_MAX_FILE_CHARS, _MAX_GROUPS, _MAX_RANKS, _MAX_CORES = 2**22, 1024, 64, 4096


class _ProfileFile(Struct):
    version: int
    workers: dict[str, Profile]  # by replica name, which begins with the role


def save_profiles(path: Path, workers: dict[str, Profile]) -> None:
    if not workers:
        raise SettingsError("no worker has run a step yet: put the cluster under load first")
    whole = {name: _with_defaults(profile) for name, profile in workers.items()}
    encoded = msgspec.json.encode(_ProfileFile(_VERSION, whole))
    try:
        path.write_bytes(msgspec.json.format(encoded) + b"\n")
    except OSError as error:
        raise SettingsError(f"cannot save the profile: {error}") from None


def load_profiles(path: Path) -> dict[str, Profile]:
    try:
        workers = read_versioned(path, _ProfileFile, _VERSION, _MAX_FILE_CHARS).workers
        if not workers or not all(map(_is_valid, workers.values())):
            raise ValueError("it needs a worker, and no speed or size may be negative or nothing")
    except ValueError as error:
        raise SettingsError(f"cannot use {path} as a profile: {error}") from None
    return workers


def _with_defaults(p: Profile) -> Profile:
    """Protobuf reads the fields that an older server does not send as empty or 0."""
    return structs.replace(p, windows=p.windows or (0,), core_multiple=p.core_multiple or 1)


def _is_valid(p: Profile) -> bool:
    terms = structs.astuple(p.step)
    sizes = p.link_bytes_per_second, p.kv_bytes_per_token, p.kv_tokens, p.max_context
    if not 0 <= min(p.tp, p.dp) <= max(p.tp, p.dp) <= _MAX_RANKS or (p.shares_experts and not p.dp):
        return False
    if not 1 <= p.core_multiple <= _MAX_CORES:
        return False
    has_slots = p.states >= 2 if p.state_bytes > 0 else p.states == p.state_bytes == 0
    if not (has_slots and 0 < len(p.windows) <= _MAX_GROUPS and min(p.windows) >= 0):
        return False
    return min(terms) >= 0 and min(sum(terms), *sizes, *structs.astuple(p.limits)) > 0
