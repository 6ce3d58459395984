"""Learns what a model asks of attention, by watching one forward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_engine.spec import ModelSpec, SoftmaxSpec
from relay_protocol.errors import SettingsError

# Models pass these on to attention, but they do not change its result.
_INERT = {"dropout", "sliding_window", "position_ids", "use_cache", "cache_position"}


class MaskRule(NamedTuple):
    """A layer gets this in place of a mask. `visible` takes the indices of a query and a key."""

    visible: Callable[..., Tensor]
    window: int | None


class ProbedLayer(NamedTuple):
    softmax: SoftmaxSpec
    sinks: Tensor | None


class AttentionProbe:
    """Stands in for attention. It refuses any call that the paged kernels could not answer."""

    def __init__(self, spec: ModelSpec, context: int) -> None:
        self._spec, self._context = spec, context
        self.layers: list[ProbedLayer] = []

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, mask: object, **options: Any) -> Tensor:
        spec = self._spec
        found = [tuple(x.shape[1:]) for x in (q, k, v)]
        if found != [(spec.heads, spec.head_dim), *[(spec.kv_heads, spec.head_dim)] * 2]:
            raise SettingsError(f"layer {len(self.layers)} has heads of another shape: {found}")
        scale = options.pop("scaling", None) or spec.head_dim**-0.5
        soft_cap, sinks = options.pop("softcap", None), options.pop("s_aux", None)
        options.pop("is_causal", None)  # The mask says the same.
        given = {
            name for name, value in options.items() if value is not None and value is not False
        }
        if unknown := given - _INERT:
            raise SettingsError(f"its attention takes {', '.join(sorted(unknown))}")
        softmax = SoftmaxSpec(scale, self._window(mask, q.device), soft_cap)
        self.layers.append(ProbedLayer(softmax, None if sinks is None else sinks.detach().float()))
        return torch.zeros_like(q)

    def _window(self, mask: object, device: torch.device) -> int | None:
        """The mask's sliding window, if it has one. The mask must otherwise be causal."""
        if isinstance(mask, MaskRule):
            window, zero = mask.window or self._context, torch.zeros((), dtype=torch.int64)
            queries = torch.tensor([0, window, self._context], device=device)[:, None]
            queries = queries.clamp(max=self._context - 1)
            keys = torch.arange(self._context, device=device)
            expected = (keys <= queries) & (keys > queries - window)
            if bool((mask.visible(zero, zero, queries, keys) == expected).all()):
                return mask.window
        raise SettingsError("its attention mask is neither causal nor a sliding window")
