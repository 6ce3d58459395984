"""Builds the engine that suits a worker's device."""

import logging
from pathlib import Path
from typing import NoReturn

from msgspec import structs

from model_engine.backends.cpu.engine import cpu_engine
from model_engine.backends.gpu.attention.backends import chosen_adapter
from model_engine.backends.gpu.device import CudaDevice
from model_engine.backends.gpu.engine import gpu_engine
from model_engine.config import DEFAULT_POOL_BYTES, Agree, EngineConfig, agree_alone
from model_engine.layers.collective import SINGLE_RANK, Collective
from model_engine.step import EncodeImage, Engine, RankResources
from model_engine.vision.support import image_support
from relay_protocol.errors import SettingsError
from relay_protocol.logs import fields
from relay_protocol.settings import WorkerSettings

log = logging.getLogger(__name__)

_DRAFT_POOL_SHARE = 0.05  # of a worker's GPU memory


def load_engine(
    path: Path,
    settings: WorkerSettings,
    resources: RankResources,
    collective: Collective = SINGLE_RANK,
    agree: Agree = agree_alone,
) -> Engine:
    """Load the model in the folder `path`, and allocate its KV pool."""
    return _build(EngineConfig.of(path, settings, resources, collective, agree))


def load_draft_engine(path: Path, settings: WorkerSettings, resources: RankResources) -> Engine:
    """Call this before loading the served model, which on a GPU takes all the remaining memory."""
    settings = structs.replace(settings, kv_blocks=None, state_slots=None, max_model_len=None)
    settings = structs.replace(settings, speculative="off")
    # These describe the served model. Drafts change no answer, so they need not be deterministic.
    settings = structs.replace(
        settings, quantization=None, kv_cache_dtype="auto", deterministic=False
    )
    config = EngineConfig.of(path, settings, resources)
    budget = DEFAULT_POOL_BYTES
    if resources.gpu is not None:
        budget = int(_DRAFT_POOL_SHARE * config.gpu_fraction * CudaDevice(config.device).capacity)
    blocks, states = config.pool_blocks(budget) // config.groups, config.state_count(budget)
    try:
        return _build(structs.replace(config, kv_blocks=blocks, state_slots=states))
    except SettingsError as error:
        raise SettingsError(f"--draft-model did not load: {error}") from error


def load_encoder(path: Path, settings: WorkerSettings, resources: RankResources) -> EncodeImage:
    """Call this before loading the served model. If the tower fails, text can still be served."""
    reason = image_support(path, settings).refusal
    if reason is None:
        from model_engine.vision.encoder import VisionEncoder  # This is slow to import.

        settings = structs.replace(settings, speculative="off")
        try:
            return VisionEncoder(
                EngineConfig.of(path, settings, resources), settings.mm_processor_kwargs
            )
        except Exception as error:  # Transformers' code may raise anything.
            reason = f"the vision tower did not load: {error}"
            log.warning("images will be refused", extra=fields(cause=reason))

    def refuse(data: bytes) -> NoReturn:
        raise SettingsError(reason)

    return refuse


def _build(config: EngineConfig) -> Engine:
    if config.resources.gpu is not None:
        gpu = CudaDevice(config.device)
        chosen_adapter(config, gpu)  # This refuses an unusable library even without Triton.
        return gpu_engine(config, gpu)
    if config.attention_backend != "auto":
        raise SettingsError(
            f"--attention-backend {config.attention_backend} needs a GPU, but this worker runs on "
            "the CPU: use --attention-backend auto"
        )
    return cpu_engine(config)
