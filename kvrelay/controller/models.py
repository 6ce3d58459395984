"""Checks each request to change a model or its adapters, and begins its operation."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import structs

from kvrelay.config import check_model_count, flag, make_model_settings, make_settings
from kvrelay.config.chat_template import looks_like_jinja
from kvrelay.config.lora_modules import check_adapter_name
from kvrelay.controller import resources
from kvrelay.controller.operations import (
    NO_ROOM,
    NO_WORKERS,
    AdapterChange,
    Addition,
    Operation,
    Removal,
    Rollout,
)
from kvrelay.controller.pools import PoolController, new_pool, room_for
from kvrelay.controller.preflight import ModelFiles
from kvrelay.controller.state import ClusterState, PoolRecord
from kvrelay.tables import standard_key
from relay_protocol.control import BY_CONTROLLER
from relay_protocol.errors import NotFoundError, SettingsError
from relay_protocol.requests import Adapter
from relay_protocol.settings import Settings

MAX_ADAPTERS = 1024  # for each model
# These describe the machines, so a model that is added has the first model's unless it is told.
_INHERITED = (
    *("device", "threads", "gpu_memory_utilization", "nixl_backend", "net_devices"),
    *("engine", "engine_python", "simulated_time_scale", "worker_timeout", "step_timeout"),
)
# These choose a program to run, a folder to write in or a server to call.
_NEED_A_KEY = ("engine_python", "engine_args", "swap_dir", "attach")


class Change(NamedTuple):
    operation: Operation
    pool: PoolRecord | None = None  # a new one
    after: str | None = None  # the id of the pool that it is listed behind, if not the last


class ModelChanges:
    """Finding a model's files can take minutes, so each change is checked before and after."""

    def __init__(self, state: ClusterState, pools: Mapping[str, PoolController]) -> None:
        self._state, self._pools = state, pools

    def settings_to_add(self, given: dict[str, object]) -> Settings:
        own, server = {standard_key(key): value for key, value in given.items()}, self._state.server
        if not (server.api_key or server.api_keys) and (keys := own.keys() & set(_NEED_A_KEY)):
            raise SettingsError(f"a cluster with no API key cannot be given {flag(min(keys))}")
        if (template := own.get("chat_template")) and not looks_like_jinja(str(template)):
            raise SettingsError("chat_template must be the template's text here, and not a path")
        served = [pool.settings for pool in self._pools.values()]
        check_model_count(len({each.model.name for each in served}) + 1)
        common = {key: value for key, value in served[0].flat().items() if key in _INHERITED}
        if "engine" in own:
            del common["engine_python"]
        settings = make_model_settings(common, own, [x.replace(lora_modules=None) for x in served])
        for name in (*settings.model.names, *settings.model.adapters):
            self._check_unused(name, "choose another name")
        return structs.replace(settings, server=server)

    def add(self, given: dict[str, object], files: ModelFiles) -> Change:
        settings, state = files.settle_expert_parallel(self.settings_to_add(given)), self._state
        others = [
            x.settings.replace(max_workers=None, **x.counts._asdict()) for x in self._pools.values()
        ]
        machine = resources.cores_and_gpus()
        share = structs.replace(
            resources.rank_resources(settings, *machine, others), cluster=state.id
        )
        on_gpus = [pool.resources for pool in state.pools if pool.resources.gpu is not None]
        if share.gpu is not None and on_gpus:  # The GPUs have been divided already.
            share = structs.replace(share, gpu_share=on_gpus[0].gpu_share)
        limit, model = resources.max_ranks(settings, share, *machine, others), settings.model
        pool = new_pool(state.pools_made, settings, files, share, limit, "starting")
        ranks = model.ranks_of(pool.targets.counts)
        if state.server.address == "local" and ranks > (spare := self._spare_ranks(pool)):
            raise SettingsError(f"it needs {ranks} ranks, and this machine has room for {spare:g}")
        steps = [f"Starting the workers of {model.name}"]
        return Change(Addition(model=model.name, pool=pool.spec.id, steps=steps), pool)

    def remove(self, name: str) -> Change:
        if isinstance(adding := self._operation_on(name), Addition):
            adding.failure = f"{name} was removed before it could serve"
            return Change(Removal(model=name, pool=adding.pool, steps=[f"Ending {name}'s start"]))
        pool = self._idle_model(name)
        serving = (x.settings.model.name for x in self._pools.values() if x.state == "serving")
        if {each for each in serving if not isinstance(self._operation_on(each), Addition)} == {
            name
        }:
            raise SettingsError(f"{name} is the only model: `kvrelay drain` ends the cluster")
        pool.set_state("retiring")
        steps = [f"Waiting for the requests to {name} to finish"]
        return Change(Removal(model=name, pool=pool.record.spec.id, steps=steps))

    def settings_to_roll_out(
        self, name: str, model: str, revision: str | None
    ) -> tuple[Settings, list[Adapter]]:
        """The new revision takes over the adapters, so they must fit it too."""
        pool = self._idle_model(name)
        if pool.settings.model.attach:
            raise SettingsError(
                f"{name} has --attach servers, whose weights kvrelay cannot replace"
            )
        source = make_settings({"model": model or None, "revision": revision}).model
        levers, started = pool.record.targets.levers, pool.settings.worker
        if started.trained_drafter:  # The new workers must load it, even if it is now turned off.
            levers = structs.replace(levers, speculative=started.speculative)
        settings = pool.settings.with_levers(levers).replace(
            model=source.name_or_path,
            revision=source.revision,
            served_model_name=name,
            draft_model=draft.model if (draft := pool.record.files.draft_source) else None,
            lora_modules=None,
            **pool.counts._asdict(),
        )
        return settings, list(pool.record.spec.adapters.values())

    def roll_out(self, settings: Settings, files: ModelFiles, carried: list[Adapter]) -> Change:
        name = settings.model.name
        old = self._idle_model(name)
        if carried != list(old.record.spec.adapters.values()):
            raise SettingsError(f"the adapters of {name} have changed meanwhile: try again")
        room = old.record.resources, old.record.max_ranks
        new = new_pool(self._state.pools_made, settings, files, *room, "starting")
        new.spec = structs.replace(new.spec, is_rolling=True)
        new.targets = new.targets.with_counts(NO_WORKERS, new.targets.grace, BY_CONTROLLER)
        new.targets = new.targets.with_newer_levers(old.record.targets)
        ranks = old.ranks_of(old.counts) + self._spare_ranks(new)
        if ranks < 2 * settings.model.ranks("decode"):
            raise SettingsError(NO_ROOM)
        old.set_rolling(True)
        ids = old.record.spec.id, new.spec.id
        steps = [f"Replacing revision {old.record.spec.revision} of {name} with {files.revision}"]
        if files.revision == old.record.spec.revision:
            steps = [f"{name} has revision {files.revision} already: restarting its workers"]
        rollout = Rollout(
            model=name, steps=steps, old=ids[0], new=ids[1], counts=old.counts, ranks=ranks
        )
        return Change(rollout, new, after=ids[0])

    def pool_to_adapt(self, model: str, name: str, replace: bool) -> PoolRecord:
        check_adapter_name(name)
        pool = self._idle_model(model).record
        if not (replace and name in pool.spec.adapters):
            self._check_unused(name, "unload that first, or choose another name")
            if len(pool.spec.adapters) >= MAX_ADAPTERS:
                raise SettingsError(f"a model can have at most {MAX_ADAPTERS} adapters")
        return pool

    def load_adapter(self, checked: PoolRecord, adapter: Adapter, replace: bool) -> Change:
        model = checked.spec.settings.model.name
        if self.pool_to_adapt(model, adapter.name, replace) is not checked:
            raise SettingsError(f"{model} has been replaced meanwhile: try again")
        adapters = checked.spec.adapters | {adapter.name: adapter}
        return self._set_adapters(checked, adapters, f"Adding the adapter {adapter.name}")

    def unload_adapter(self, name: str) -> Change:
        """Its running requests finish, and a worker drops it when it needs the slot."""
        holder = next((x for x in self._pools.values() if name in x.record.spec.adapters), None)
        if holder is None:
            raise NotFoundError(f"no adapter is named {name!r:.200}")
        pool = self._idle_model(holder.settings.model.name).record
        others = {key: each for key, each in pool.spec.adapters.items() if key != name}
        return self._set_adapters(pool, others, f"Removing the adapter {name}")

    def _set_adapters(self, pool: PoolRecord, adapters: dict[str, Adapter], step: str) -> Change:
        spec = pool.spec
        self._pools[spec.id].set_adapters(adapters)
        return Change(AdapterChange(model=spec.settings.model.name, pool=spec.id, steps=[step]))

    def _check_unused(self, name: str, remedy: str) -> None:
        for spec in (pool.record.spec for pool in self._pools.values()):
            if name in spec.names:
                kind = "an adapter" if name in spec.adapters else "another model"
                raise SettingsError(f"{kind} is named {name!r:.200}: {remedy}")

    def _spare_ranks(self, pool: PoolRecord) -> float:
        spare = room_for(pool, self._pools.values())
        return max(0, min(spare, resources.spare_ranks(pool.spec.settings, pool.resources)))

    def _operation_on(self, name: str) -> Operation | None:
        """An adapter's change is made at once, so it holds no other change up."""
        operations = (
            x for x in self._state.operations.values() if not isinstance(x, AdapterChange)
        )
        return next((each for each in operations if each.model == name and not each.is_done), None)

    def _idle_model(self, name: str) -> PoolController:
        if operation := self._operation_on(name):
            raise SettingsError(f"{name} is being changed already: {operation.steps[-1]}")
        for pool in self._pools.values():
            if pool.settings.model.name == name:
                return pool
        raise NotFoundError(f"no model is named {name!r:.200}")
