"""Runs a paged row's forward pass in stages, so that other steps can go between them."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor

from model_engine.batch import ForwardBatch
from model_engine.layers.decoder import Decoder
from model_engine.offload import OffloadStore
from model_engine.paging.attention import StreamedAttention
from model_engine.spec import AttentionSpec
from model_engine.step import PagedStep


class _Pass(NamedTuple):
    batch: ForwardBatch
    attention: StreamedAttention
    layer_outputs: Iterator[Tensor]


class PagedRunner:
    """A stage ends with a layer of full attention, and the last one with the model.

    One pass is under way at a time. A new one replaces any that was left unfinished.
    """

    def __init__(self, model: Decoder, pool: Tensor, states: Tensor) -> None:
        self._model, self._cache, layout = model, (pool, states), model.layout
        self._layers = [
            (group, place)
            for layer, group, place in zip(
                model.spec.layers, layout.tables, layout.places, strict=True
            )
            if isinstance(layer.mixer, AttentionSpec) and not layout.windows[group]
        ]
        self.stages = len(self._layers)
        self._reader = ThreadPoolExecutor(1, "pages")
        self._pass: _Pass | None = None

    def read_from(self, store: OffloadStore) -> None:
        self._store = store

    def begin(self, batch: ForwardBatch, step: PagedStep) -> None:
        parts = self._model.kernels, self._layers, step, batch.spans[0][1], self._cache[0]
        attention = StreamedAttention(*parts, self._store, self._reader)
        outputs = self._model.layer_outputs(batch._replace(paged=attention), *self._cache)
        self._pass = _Pass(batch, attention, outputs)

    def advance(self, step: PagedStep) -> Tensor | None:
        """Run the step's stages. After the last, return the hidden states that the row wants."""
        assert self._pass is not None
        batch, attention, layer_outputs = self._pass
        with self._model.adapters.applying(batch):
            for x in layer_outputs:  # noqa: B007
                if attention.layers_done == step.stop < self.stages:
                    return None
        return x.index_select(0, batch.wanted)

    def found_damage(self, step: PagedStep) -> bool:
        """Whether any rank has read a damaged page in this pass. Every rank must call it."""
        assert self._pass is not None
        is_on_disk = max(step.pages, default=-1) >= len(self._store.host)
        is_sound = not self._pass.attention.is_damaged
        return is_on_disk and not self._model.collective.all_reduce_min(int(is_sound))
