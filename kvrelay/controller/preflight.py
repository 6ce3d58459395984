"""Checks of a model's files, made before a worker is started from them."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from model_engine.drafters.spec import is_dflash, load_drafter_spec, require_mtp_weights
from model_engine.loader.checkpoint import loads_weights, locate, revision
from model_engine.loader.config import load_spec
from model_engine.loader.summary import ModelSummary
from model_engine.lora.peft import check_adapter
from model_engine.spec import ModelSpec
from relay_protocol.errors import SettingsError
from relay_protocol.requests import Adapter
from relay_protocol.settings import Settings

log = logging.getLogger(__name__)

_REVISION_DIGITS = 12


class ModelSource(NamedTuple):
    """A folder, or a name and a commit for each machine to look up in its own cache."""

    model: str
    revision: str | None = None

    def find(self, settings: Settings) -> Path:
        return locate(self.model, loads_weights(settings.worker), self.revision).resolve()


def is_folder(name: str) -> bool:
    return os.path.isdir(Path(name).expanduser())  # noqa: PTH112 (is_dir raises on long names)


def is_fetched_by_workers(name: str, settings: Settings) -> bool:
    """Whether each worker gets this model from Hugging Face, and not from our own folder."""
    is_private = settings.server.address == "local"
    return not (is_folder(name) or (is_private and settings.runs_own_engine))


def find_files(
    settings: Settings, latest: bool = False, carried: Iterable[Adapter] = ()
) -> "ModelFiles":
    """Find a model's files, and raise if it cannot be served as the settings ask.

    With `latest`, Hugging Face is asked what the revision is now, even if one is cached. `carried`
    has the adapters of a revision that this one replaces.
    """
    name, wanted = settings.model.name_or_path, settings.model.revision
    if wanted is not None and is_folder(name):
        raise SettingsError(f"--revision is for Hugging Face models, and {name} is a folder")
    folder = locate(name, _holds_weights(name, settings), wanted, latest).resolve()
    checked_context(settings, folder)
    files = ModelFiles(settings, folder, find_draft(settings))
    wanted_adapters = [(name, source, None) for name, source in settings.model.adapters.items()]
    for name, source, commit in wanted_adapters + [(x.name, x.source, x.commit) for x in carried]:
        files.adapters[name] = files.find_adapter(name, source, settings, commit)
    return files


def find_draft(settings: Settings) -> Path | None:
    if settings.worker.draft_model is None:
        return None
    if settings.worker.engine == "simulated":
        raise SettingsError("--engine simulated runs no model, so takes no --draft-model")
    name = settings.worker.draft_model
    return locate(name, _holds_weights(name, settings)).resolve()


def _source(name: str, folder: Path, settings: Settings) -> ModelSource:
    by_name = is_fetched_by_workers(name, settings)
    return ModelSource(name, folder.name) if by_name else ModelSource(str(folder))


def _holds_weights(name: str, settings: Settings) -> bool:
    """Whether the model's folder on this machine has weights, which only workers load."""
    is_needed = settings.runs_own_engine and loads_weights(settings.worker)
    return is_needed and not is_fetched_by_workers(name, settings)


class ModelFiles:
    """The folders that a cluster serves from, and what they held when it started.

    Weights that workers fetch are not checked here, as a commit's files cannot change.
    """

    def __init__(self, settings: Settings, model: Path, draft: Path | None = None) -> None:
        self.model, self.draft = model, draft
        self._vocab_size = ModelSummary.load(model).vocab_size
        self._impl = settings.worker.model_impl
        self._has_weights = _holds_weights(settings.model.name_or_path, settings)
        self._has_draft_weights = _holds_weights(settings.worker.draft_model or "", settings)
        self._drafter = settings.worker.trained_drafter
        self._at_start, self._block_drafter_at_start = self._fingerprints(), self._block_drafter()
        self._check_draft()
        self._check_trained_drafter(settings)
        self.source = _source(settings.model.name_or_path, model, settings)
        draft_name = settings.worker.draft_model or ""
        self.draft_source = _source(draft_name, draft, settings) if draft else None
        self.commit = None if is_folder(settings.model.name_or_path) else model.name
        self.revision = (self.commit or revision(model))[:_REVISION_DIGITS]
        self.adapters: dict[str, Adapter] = {}  # those that its pool starts with

    def find_adapter(
        self, name: str, source: str, settings: Settings, commit: str | None = None
    ) -> Adapter:
        """Raise if the adapter cannot be served on this model as the settings ask."""
        if not settings.runs_own_engine or settings.model.attach:
            raise SettingsError("adapters cannot go with --engine vllm or --attach")
        model = self.model if self.model.is_dir() else locate(self.source.model, False, self.commit)
        spec = load_spec(model, self._impl)
        return check_adapter(name, source, spec, settings.worker.max_lora_rank, commit)

    def settle_expert_parallel(self, settings: Settings) -> Settings:
        """Ranks that have no experts to share need no NCCL, and so no GPU of their own."""
        if not (settings.model.enable_expert_parallel and settings.runs_own_engine):
            return settings
        shares = load_spec(self.model, self._impl).shares_experts(settings.model)
        return settings.replace(enable_expert_parallel=shares)

    def check_unchanged(self) -> None:
        """Raise if a worker started now could not serve beside those that are running.

        The draft model's weights may change, because drafts never change an answer. A block
        drafter's may not, because its KV passes between workers.
        """
        if self.source.revision and not self.model.is_dir():
            return  # The controller has moved to a machine that has not fetched the model.
        locate(str(self.model), self._has_weights)
        for part, fingerprint in self._fingerprints().items():
            if fingerprint != self._at_start[part]:
                raise SettingsError(
                    f"{part} in {self.model} changed after the cluster started."
                    " Put the old files back, or run `kvrelay rollout` to serve the new ones"
                )
        if self._block_drafter() != self._block_drafter_at_start:
            raise SettingsError(
                f"the drafter in {self.draft} changed after the cluster started."
                " Put the old files back, or run `kvrelay rollout` to serve with the new ones"
            )
        self._check_draft()

    def _fingerprints(self) -> dict[str, str | None]:
        found = {name: _digest(self.model / name) for name in ("config.json", "tokenizer.json")}
        return found | {"the weights": revision(self.model) if self._has_weights else None}

    def _block_drafter(self) -> str | None:
        if not (self.draft and self._drafter == "dflash" and self._has_draft_weights):
            return None
        return revision(locate(str(self.draft)))

    def _check_trained_drafter(self, settings: Settings) -> None:
        if self._drafter:
            load_drafter_spec(
                spec := load_spec(self.model, self._impl), settings.worker, self.draft
            )
            if self._drafter == "mtp" and self._has_weights:
                require_mtp_weights(spec, self.model)

    def _check_draft(self) -> None:
        if self.draft is None or self._drafter == "dflash":
            return
        folder = locate(str(self.draft), self._has_draft_weights)
        if is_dflash(folder):
            raise SettingsError("--draft-model is a block drafter: serve with --speculative dflash")
        size = load_spec(folder, self._impl).vocab_size
        if size != self._vocab_size:
            raise SettingsError(
                f"--draft-model has a vocabulary of {size} tokens, and the model"
                f" {self._vocab_size}: they must be the same"
            )


def checked_context(settings: Settings, model: Path) -> int | None:
    """Raise if the model cannot be served as the settings ask, or else return its context length.

    None means that another engine will judge the model, and choose the length.
    """
    if not settings.runs_own_engine:
        return None
    config = load_spec(model, settings.worker.model_impl)
    if config.impl == "transformers" and "self" in settings.worker.proposers:
        raise SettingsError("--speculative self needs a model of a native family")
    config.check_options(settings.worker)
    context = config.context(settings.worker)
    _check_ranks(settings, config)
    return context


def _check_ranks(settings: Settings, config: ModelSpec) -> None:
    model, worker = settings.model, settings.worker
    for role in ("prefill", "decode"):
        config.check_ranks(model.tp(role), f"--{role}-tp")
        if worker.two_phase_prefill and model.tp(role) > 1:
            # One rank that ran out of memory could not start again while the others went on.
            raise SettingsError(f"--two-phase-prefill cannot go with --{role}-tp")
        if worker.engine == "simulated" and model.tp(role) > 1:
            raise SettingsError(f"--engine simulated has no ranks, so --{role}-tp must be 1")
    if model.enable_expert_parallel and not config.shares_experts(model):
        log.warning(
            "--enable-expert-parallel has no effect: it needs workers of several ranks, and a model"
            " of a native family that has at least as many experts"
        )


def _digest(file: Path) -> str | None:
    return xxhash.xxh3_64_hexdigest(file.read_bytes()) if file.is_file() else None
