"""A transformers model whose attention, through `AttentionInterface`, uses the paged pool."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor

from kv_cache.hashes import blocks_for
from model_engine.backends.reference.kernels import TorchAttention, store_kv
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.layers.kernels import AttentionBackend
from model_engine.self_check.checker import TOLERANCES, RandomInputs, batch_of, row
from model_engine.transformers_impl.probe import AttentionProbe, MaskRule
from relay_protocol.errors import SettingsError

_IMPLEMENTATION = "kvrelay"
_CHECKED_TOKENS = 24
# This is not an argument of the forward pass, because not every model passes those on to attention.
_ATTEND = ContextVar[Callable[..., Tensor]]("attend")


def _attention(
    module: object, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """A step's tokens are one long row to transformers: [1, head, token, dim]."""
    attend = _ATTEND.get()
    return attend(*(x[0].transpose(0, 1) for x in (q, k, v)), attention_mask, **options)[None], None


def _mask(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any
) -> MaskRule:
    return MaskRule(mask_function, local_size)


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _mask)


class TransformersModel:
    """A `CausalLM`. It is built only if it gives what the model gives with its own attention.

    `config` is the engine's, with the layers that the probe found. The engine then checks its
    attention backends on those layers, and sets `attention` to the fastest.
    """

    adapters = None

    decoder = None

    def __init__(self, config: EngineConfig) -> None:
        self.attention: AttentionBackend = TorchAttention()
        length = min(_CHECKED_TOKENS, config.max_context)
        prompts = RandomInputs(config).integers(config.model.vocab_size, 2, length)
        with _refusing(config):
            self._model = _load(config).eval().requires_grad_(False)
            expected = self._model(prompts.long(), use_cache=False).logits
            self._model.set_attn_implementation(_IMPLEMENTATION)
            self._split_off_head()
            self._probe(config, prompts[0])
            self._require_same_logits(prompts.tolist(), expected)

    def forward(self, batch: ForwardBatch, pool: Tensor, states: Tensor | None = None) -> Tensor:
        batches, layout = batch.by_group(), self._layout
        layers = zip(layout.views(pool, None), layout.tables, self._layers, strict=True)

        def attend(q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object) -> Tensor:
            kv, group, layer = next(layers)
            store_kv(k.to(kv.dtype), v.to(kv.dtype), kv, batches[group].slots)
            queries = q.to(kv.dtype).contiguous()
            return self.attention(queries, kv, batches[group], *layer).to(v.dtype)

        hidden: Tensor = self._run_layers(batch.tokens, batch.positions, attend).last_hidden_state
        return hidden[0].index_select(0, batch.wanted)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=hidden[None]).logits
        return logits[0].float().contiguous()

    def _run_layers(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Any:
        # Without an `attention_mask`, transformers would wait for the GPU to look for packed rows.
        running = _ATTEND.set(attend)
        try:
            return self._layers_forward(
                input_ids=tokens.long()[None],
                position_ids=positions.long()[None],
                attention_mask=torch.ones_like(tokens)[None],
                use_cache=False,
            )
        finally:
            _ATTEND.reset(running)

    def _split_off_head(self) -> None:
        """Make the model's `forward` skip its layers, so that it runs only what follows them.

        That is more than the head's product: some models scale or cap their logits there.
        """
        decoder = self._model.get_decoder()
        self._layers_forward = decoder.forward
        decoder.forward = lambda *_, inputs_embeds, **__: self._output(inputs_embeds)

    def _probe(self, config: EngineConfig, tokens: Tensor) -> None:
        probe, spec = AttentionProbe(config.model, config.max_context), config.model
        positions = torch.arange(len(tokens), device=tokens.device)
        self._output = type(self._run_layers(tokens, positions, probe))
        if len(probe.layers) != len(spec.layers):
            raise SettingsError(f"its {len(spec.layers)} layers attend {len(probe.layers)} times")
        self._layers = probe.layers
        layers = (
            replace(x, mixer=replace(x.mixer, softmax=softmax, sinks=sinks is not None))
            for x, (softmax, sinks) in zip(spec.layers, probe.layers, strict=True)
        )
        self.config = replace(config, model=replace(spec, layers=tuple(layers)))
        self._layout = self.config.layout

    def _require_same_logits(self, prompts: list[list[int]], expected: Tensor) -> None:
        """Two prompts share two steps, which shows any state or position that is kept elsewhere."""
        config, length = self.config, len(prompts[0])
        blocks = blocks_for(length, config.block_size) * config.groups
        tables = [list(range(blocks)), list(range(blocks, 2 * blocks))]
        pool = expected.new_empty(2 * blocks, *config.block_shape, dtype=config.dtype)
        for start, stop in (0, length // 2), (length // 2, length):
            rows = [row(x, start, stop, table) for x, table in zip(prompts, tables, strict=True)]
            actual = self.logits(self.forward(batch_of(config, rows, 2, config.groups), pool))
            wanted = expected[:, start:stop].float()
            spread = (wanted - wanted.mean(2, keepdim=True)).norm(dim=2)
            errors = (actual.view_as(wanted) - wanted).norm(dim=2) / spread
            # Each row is judged by its median, because rounding may change one token's experts.
            error = float(errors.quantile(0.5, dim=1).max())
            if not error <= 10 * TOLERANCES[config.dtype]:  # NaN fails too.
                raise SettingsError(f"in a batch, its logits have a relative error of {error:.2g}")


def _load(config: EngineConfig) -> Any:
    """The model, with its own plain attention."""
    auto: Any = transformers.AutoModelForCausalLM
    options = {"dtype": config.dtype, "attn_implementation": "eager", "trust_remote_code": False}
    if config.load_format == "dummy":
        with torch.random.fork_rng(), config.device:
            torch.manual_seed(0)
            return auto.from_config(transformers.AutoConfig.from_pretrained(config.path), **options)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    model, report = auto.from_pretrained(
        config.path, use_safetensors=True, output_loading_info=True, **options
    )
    if missing := report["missing_keys"]:  # Transformers has filled these with random values.
        raise SettingsError(f"its weights lack {min(missing)}")
    for weight in model.parameters():  # A weight may be a view of its file, which could change.
        weight.data = weight.data.to(config.device, copy=True)
    return model.to(config.device)


@contextmanager
def _refusing(config: EngineConfig) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A model's code may raise anything with another attention.
        cause = str(error) if isinstance(error, SettingsError) else repr(error)
        raise SettingsError(
            f"the model in {config.path} cannot run exactly on transformers' code: {cause}. "
            "Use --engine vllm"
        ) from error
