"""Launches steps on a GPU without waiting for them."""

from collections.abc import Callable

import torch
from msgspec import Struct
from torch import Tensor

from model_engine.backends.gpu.device import CudaDevice
from model_engine.backends.gpu.graphs import DecodeGraphs, PiecewiseGraphs
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.drafters.base import TrainedDrafter
from model_engine.layers.decoder import CausalLM
from model_engine.runner import ModelRunner, StepTensors
from model_engine.sampling.sampler import SamplingKernels
from model_engine.step import LaunchedStep, Step, StepResult
from relay_protocol.errors import SettingsError
from relay_protocol.requests import Adapter


class _PendingStep(Struct):
    outputs: StepTensors  # host tensors that the device is still writing
    wait: Callable[[], None]

    def result(self) -> StepResult:
        self.wait()  # Wait even if nothing was drawn, because the step's blocks may be sent next.
        return self.outputs.result()


class GpuRunner(ModelRunner):
    def __init__(
        self,
        config: EngineConfig,
        gpu: CudaDevice,
        model: CausalLM,
        pool: Tensor,
        kernels: SamplingKernels,
        states: Tensor | None = None,
        drafter: TrainedDrafter | None = None,
    ) -> None:
        super().__init__(config, model, pool, kernels, states, drafter)
        self.gpu = gpu
        self.graphs: DecodeGraphs | None = None
        self.piecewise: PiecewiseGraphs | None = None

    def launch(self, step: Step) -> LaunchedStep:
        self.gpu.select()
        return super().launch(step)

    def load_adapter(self, adapter: Adapter, evicted: int | None = None) -> None:
        if self.config.deterministic:
            raise SettingsError("on a GPU, adapters cannot go with --deterministic")
        try:
            super().load_adapter(adapter, evicted)
        except torch.OutOfMemoryError as error:
            raise SettingsError("the GPU has no room for it: serve with --enable-lora") from error

    def compute(self, step: Step) -> Tensor:
        is_plain = not (step.num_extends or step.shallow or any(row.adapter for row in step.rows))
        if self.graphs and is_plain and len(step.rows) <= self.graphs.max_rows:
            return self.graphs.run(step.rows, self._drawn)
        return super().compute(step)

    def forward(self, batch: ForwardBatch) -> Tensor:
        is_plain = not (batch.shallow or batch.adapters or batch.images)
        if self.piecewise and is_plain and len(batch.tokens) <= self.piecewise.max_tokens:
            return self.piecewise.run(batch)
        return super().forward(batch)

    def finish(self, outputs: StepTensors) -> LaunchedStep:
        fetched = outputs.map(self.gpu.fetch)
        return _PendingStep(fetched, self.gpu.mark())
