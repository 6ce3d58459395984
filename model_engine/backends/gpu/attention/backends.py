"""Chooses the attention backends to try: the library that the settings name, then Triton."""

from torch import Tensor

from model_engine.backends.gpu.attention.flash_attention import FlashAttention2, FlashAttention3
from model_engine.backends.gpu.attention.flash_infer import FlashInfer
from model_engine.backends.gpu.attention.library import AttentionUnavailableError, LibraryAttention
from model_engine.backends.gpu.device import CudaDevice
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.layers.kernels import AttentionBackend, KeyTile
from model_engine.spec import SoftmaxSpec
from model_engine.step import padded_rows
from relay_protocol.errors import SettingsError

# For each value of `--attention-backend` that names a library: its adapters, best first.
_ADAPTERS: dict[str, list[type[LibraryAttention]]] = {
    "flash-attn": [FlashAttention3, FlashAttention2],
    "flashinfer": [FlashInfer],
}


class TritonAttention:
    capturable = True

    def __init__(self, config: EngineConfig, gpu: CudaDevice) -> None:
        from model_engine.backends.gpu.kernels.attention import attention  # This imports Triton.

        self._attention = attention
        self._max_rows = padded_rows(config.limits.max_batch_size)
        self._processors, self._deterministic = gpu.processors, config.deterministic

    def __call__(
        self,
        q: Tensor,
        kv: Tensor,
        batch: ForwardBatch,
        softmax: SoftmaxSpec,
        sinks: Tensor | None = None,
        scales: Tensor | None = None,
        tile: KeyTile | None = None,
    ) -> Tensor:
        rule = self._max_rows, self._processors, scales, self._deterministic
        return self._attention(q, kv, batch, softmax, sinks, *rule, tile)


def attention_backends(config: EngineConfig, gpu: CudaDevice) -> dict[str, AttentionBackend]:
    """The backends to try, by name, in order. The first that passes the self-check is used."""
    triton = TritonAttention(config, gpu)
    if (adapter := chosen_adapter(config, gpu)) is None:
        return {"triton": triton}
    try:
        return {adapter.name: adapter(config, gpu), "triton": triton}
    except Exception as error:  # Another version of the library may raise anything.
        raise _unusable_backend(config, [f"{adapter.name} did not start ({error!r})"]) from error


def chosen_adapter(config: EngineConfig, gpu: CudaDevice) -> type[LibraryAttention] | None:
    """The adapter of the library that the settings name, if any. An unusable library is refused."""
    if config.attention_backend not in _ADAPTERS:
        return None
    if any(attention.sinks for attention in config.model.attentions):
        raise _unusable_backend(config, ["this model has attention sinks"])
    if config.model.is_latent:
        raise _unusable_backend(config, ["this model has latent attention"])
    if config.kv_dtype != config.dtype:
        raise _unusable_backend(config, ["it does not read the 8-bit KV of --kv-cache-dtype"])
    if config.deterministic:
        raise _unusable_backend(config, ["--deterministic needs one order of sums in every batch"])
    reasons = []
    for adapter in _ADAPTERS[config.attention_backend]:
        try:
            adapter.load(config, gpu)
        except AttentionUnavailableError as error:
            reasons.append(f"{adapter.name} {error}")
        else:
            return adapter
    raise _unusable_backend(config, reasons)


def _unusable_backend(config: EngineConfig, reasons: list[str]) -> SettingsError:
    return SettingsError(
        f"--attention-backend {config.attention_backend} cannot serve: {'; '.join(reasons)}. "
        "--attention-backend auto needs no library"
    )
