"""Builds the trained drafter that an engine's config names."""

from model_engine.config import EngineConfig
from model_engine.drafters.base import TrainedDrafter
from model_engine.drafters.dflash import DFlashDrafter
from model_engine.drafters.mtp import MtpDrafter
from model_engine.drafters.spec import DFlashSpec, MtpSpec
from model_engine.layers.decoder import Decoder
from relay_protocol.errors import SettingsError


def load_drafter(config: EngineConfig, served: Decoder) -> TrainedDrafter | None:
    if config.drafter is None:
        return None
    spec, checkpoint, _ = config.drafter
    # These follow the served model's device and type, even if a backend has changed them.
    weights = config.weights._replace(model=spec.model)
    try:
        if isinstance(spec, MtpSpec):
            return MtpDrafter(config, served, spec, weights)
        assert isinstance(spec, DFlashSpec)
        if checkpoint is not None:
            weights = weights._replace(source=checkpoint.read, stored=checkpoint)
        return DFlashDrafter(config, served, spec, weights.unquantized())
    except SettingsError as error:
        raise SettingsError(f"--speculative {spec.name} did not load: {error}") from error
