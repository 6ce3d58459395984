"""Divides a model's layers into cache groups."""

from collections import defaultdict
from typing import TYPE_CHECKING, NamedTuple

from model_engine.spec import AttentionSpec, ModelSpec

if TYPE_CHECKING:
    from torch import Tensor

_MAX_PADDING = 0.15  # of the attention layers


class CacheLayout(NamedTuple):
    """Every paged group has equally many layers, so one pool's blocks can serve any of them.

    Gemma 3 has five window layers for each full one, so it gets one full group and five of windows.
    """

    windows: tuple[int, ...]  # as in `KvFormat`
    block_layers: int
    state_layers: int
    tables: list[int]  # by layer: the group whose block table it reads, which is 0 if it has none
    places: list[int]  # by layer: its index among a block's layers, followed by a state's

    @classmethod
    def of(cls, model: ModelSpec) -> "CacheLayout":
        by_window, recurrent = defaultdict[int, list[int]](list), []
        for index, layer in enumerate(model.layers):
            if isinstance(layer.mixer, AttentionSpec):
                window = layer.mixer.softmax.window or 0
                by_window[window if window < model.max_context else 0].append(index)
            else:
                recurrent.append(index)
        size = _group_size([len(layers) for layers in by_window.values()])
        paged = [
            (window, layers[start : start + size])
            for window, layers in sorted(by_window.items())
            for start in range(0, len(layers), size)
        ]
        tables, places = [0] * len(model.layers), [0] * len(model.layers)
        for group, (_, layers) in enumerate(paged):
            for place, index in enumerate(layers):
                tables[index], places[index] = group, place
        for place, index in enumerate(recurrent, size):
            places[index] = place
        return cls(tuple(window for window, _ in paged), size, len(recurrent), tables, places)

    def state_shape(self, model: ModelSpec) -> tuple[int, int, int]:
        """Of a state slot, which is float32: [head, layer, `head_state`]."""
        state = model.recurrence
        return (state.heads, self.state_layers, state.head_state) if state else (0, 0, 0)

    def views(self, pool: "Tensor", states: "Tensor | None") -> list["Tensor"]:
        """Each layer's view of the pool, or of the states."""
        own = pool.unbind(2)[: self.block_layers]  # A trained drafter's layers may follow.
        views = own + (states.unbind(2) if states is not None else ())
        return [views[place] for place in self.places]


def _group_size(counts: list[int]) -> int:
    """The most layers that a group can have, if the last groups are to need little padding."""
    sizes = range(1, min(counts) + 1)
    allowed = _MAX_PADDING * sum(counts)
    return max(size for size in sizes if sum(-count % size for count in counts) <= allowed)
