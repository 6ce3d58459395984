"""Makes each model's `Settings` from its values, and refuses those that cannot go together."""

import logging
from collections.abc import Iterable, Mapping

from engine_adapter.vllm.command import split_engine_args
from kvrelay.config.values import convert, flag
from kvrelay.config.vllm_aliases import overlay
from kvrelay.tables import errors_in
from relay_protocol.errors import SettingsError
from relay_protocol.settings import (
    FIELDS,
    IN_LOCKSTEP,
    NUMERIC_SETTINGS,
    OWN_ENGINE_ONLY,
    ServerSettings,
    Settings,
    checked_proposers,
)

log = logging.getLogger(__name__)

MAX_MODELS = 64

_IDENTITY_KEYS = ("model", "revision", "served_model_name", "aliases", "lora_modules", "attach")
_STARTED_WORKERS_ONLY = ("min_workers", "max_workers", "prefill_tp", "decode_tp", "engine_args")


def make_all_settings(values: Mapping[str, object]) -> list[Settings]:
    """The settings of each model. What stands beside `models` is a default for all of them."""
    common = overlay({}, values)
    if not (entries := common.pop("models", None)):
        return [make_settings(common)]
    if not (isinstance(entries, list | tuple) and all(isinstance(x, Mapping) for x in entries)):
        raise SettingsError("models must be a list, with the settings of each model")
    check_model_count(len(entries))
    if key := next((key for key in _IDENTITY_KEYS if common.get(key)), None):
        raise SettingsError(f"with a list of models, give {key} in one of its entries")
    models: list[Settings] = []
    for number, entry in enumerate(entries, 1):
        with errors_in(f"model {number}"):
            models.append(make_model_settings(common, entry, models))
    return models


def make_model_settings(
    common: Mapping[str, object], own: Mapping[str, object], others: Iterable[Settings]
) -> Settings:
    """The settings of one more model, in a cluster that has `others`."""
    values = overlay({key: value for key, value in common.items() if key == "prefill"}, own)
    if key := next((key for key in values if key in ServerSettings.__struct_fields__), None):
        raise SettingsError(f"{key} belongs to the whole cluster, and not to one model")
    settings = make_settings({**common, **values})
    for other in others:
        _check_names_differ(settings, other)
    return settings


def check_model_count(count: int) -> None:
    if count > MAX_MODELS:
        raise SettingsError(f"a cluster can have at most {MAX_MODELS} models")


def make_settings(given: Mapping[str, object]) -> Settings:
    values = split_served_names(overlay({}, given))
    checked = {key: convert(key, value) for key, value in values.items()}
    if not checked.get("model"):
        raise SettingsError("name a model: a Hugging Face name, or a folder")
    counts_given = any(values.get(key) is not None for key in ("prefill", "decode"))
    if checked.get("attach"):  # kvrelay then starts only the workers that it is asked for.
        checked |= {key: 0 for key in ("prefill", "decode") if values.get(key) is None}
    settings = Settings.from_flat(**checked, counts_given=counts_given)
    if settings.model.max_workers == 1 and not settings.model.asks_for_split:
        settings = settings.replace(prefill=0)
    _check_engine(settings)
    _check_combinations(settings)
    return settings


def split_served_names(values: Mapping[str, object]) -> dict[str, object]:
    """Of several served names, the first is the model's name and the others are aliases."""
    if not isinstance(names := values.get("served_model_name"), list | tuple):
        return dict(values)
    first, *others = [convert("served_model_name", name) for name in names] or [None]
    if name := next((name for name in others if "," in (name or "")), None):
        raise SettingsError(f"--served-model-name cannot have a comma in a second name: {name!r}")
    aliases = [
        *(name for name in others if name != first),
        convert("aliases", values.get("aliases")),
    ]
    return {**values, "served_model_name": first, "aliases": list(filter(None, aliases))}


def _check_names_differ(settings: Settings, other: Settings) -> None:
    """A request's `model` may be a name, an alias or an adapter, so none of them may repeat."""
    taken = dict.fromkeys(other.model.names, "another model")
    taken |= dict.fromkeys(other.model.adapters, f"an adapter of {other.model.name}")
    fixes = dict.fromkeys(settings.model.names, "set served_model_name")
    fixes |= dict.fromkeys(settings.model.adapters, "change the name in lora_modules")
    if name := next((name for name in fixes if name in taken), None):
        raise SettingsError(f"{taken[name]} is named {name!r}: {fixes[name]}")


def _check_engine(settings: Settings) -> None:
    """Refuse any setting that none of the cluster's workers could follow."""
    model, engine = settings.model, settings.worker.engine
    changed = [key for key, value in settings.flat().items() if value != FIELDS[key].default]

    def refuse(keys: Iterable[str], problem: str) -> None:
        if key := next((key for key in keys if key in changed), None):
            raise SettingsError(f"{flag(key)} {problem}")

    if not model.decode and (model.prefill or not model.attach):
        raise SettingsError("--decode cannot be 0, unless every worker is an --attach server")
    if engine != "vllm":
        refuse(("engine_python", "engine_args"), "needs --engine vllm")
    if engine == "simulated":
        refuse(NUMERIC_SETTINGS, "cannot go with --engine simulated, which runs no model")
        if name := settings.worker.trained_drafter:
            raise SettingsError(
                f"--speculative {name} needs a model, and --engine simulated has none"
            )
    if model.attach:
        refuse(["planner"], "cannot go with --attach, as it cannot resize attached servers")
        refuse(["deterministic"], "cannot go with --attach, as other servers give other bits")
        if engine == "simulated":
            raise SettingsError("--attach cannot go with simulated workers")
    if not model.decode:
        refuse(
            (*OWN_ENGINE_ONLY, *_STARTED_WORKERS_ONLY),
            "has no effect on --attach servers. Add --decode N to start workers beside them",
        )
    elif engine == "vllm":
        refuse(
            OWN_ENGINE_ONLY,
            "cannot go with --engine vllm. If vLLM has such a flag, give it in --engine-args",
        )
        split_engine_args(settings.worker.engine_args)
        if model.enable_expert_parallel:
            log.warning("--enable-expert-parallel has no effect on vLLM: give it in --engine-args")
    if model.attach or engine == "vllm":
        refuse(["adaptive_sampling"], "cannot go with --engine vllm or --attach")


def _check_combinations(settings: Settings) -> None:
    model, worker = settings.model, settings.worker
    checked_proposers(worker.speculative, worker.draft_model is not None)
    if "dflash" in worker.proposers and (others := {"draft", "mtp"} & set(worker.proposers)):
        raise SettingsError(f"--speculative cannot have both dflash and {min(others)}")
    if worker.deterministic and model.prefill_tp != model.decode_tp:
        raise SettingsError(
            "--deterministic needs --prefill-tp and --decode-tp to be equal, as each size rounds"
            " in its own way"
        )
    if model.may_keep_step and "self" in worker.proposers:
        raise SettingsError(f"--speculative self {IN_LOCKSTEP}")
    if model.may_keep_step and worker.two_phase_prefill:
        raise SettingsError(f"--two-phase-prefill {IN_LOCKSTEP}")
    if model.name in model.names[1:]:
        raise SettingsError(f"--aliases repeats the model's own name, {model.name!r}")
    if name := next((name for name in model.names if name in model.adapters), None):
        raise SettingsError(f"--lora-modules gives an adapter the model's own name, {name!r}")
    if worker.swap_dir is not None and not worker.swap_disk_mib:
        raise SettingsError("--swap-dir needs --swap-disk-mib, which says how much of it to use")
    total, (min_workers, max_workers) = model.prefill + model.decode, model.worker_bounds
    if not min_workers <= total <= max_workers:
        raise SettingsError(
            f"--prefill and --decode make {total} workers, but --min-workers and --max-workers"
            f" allow {min_workers} to {max_workers}"
        )
