"""Launches steps on a GPU without waiting for them."""

from collections.abc import Callable

from msgspec import Struct
from torch import Tensor

from model_engine.backends.gpu.device import CudaDevice
from model_engine.backends.gpu.graphs import DecodeGraphs, PiecewiseGraphs
from model_engine.batch import ForwardBatch
from model_engine.config import EngineConfig
from model_engine.layers.decoder import CausalLM
from model_engine.runner import ModelRunner, StepTensors
from model_engine.sampling.sampler import SamplingKernels
from model_engine.step import LaunchedStep, Step, StepResult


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
    ) -> None:
        super().__init__(config, model, pool, kernels, states)
        self.gpu = gpu
        self.graphs: DecodeGraphs | None = None
        self.piecewise: PiecewiseGraphs | None = None

    def launch(self, step: Step) -> LaunchedStep:
        self.gpu.select()
        return super().launch(step)

    def compute(self, step: Step) -> Tensor:
        decode_only = not (step.num_extends or step.shallow)
        if self.graphs and decode_only and len(step.rows) <= self.graphs.max_rows:
            return self.graphs.run(step.rows, self._drawn)
        return super().compute(step)

    def forward(self, batch: ForwardBatch) -> Tensor:
        if self.piecewise and not batch.shallow and len(batch.tokens) <= self.piecewise.max_tokens:
            return self.piecewise.run(batch)
        return super().forward(batch)

    def finish(self, outputs: StepTensors) -> LaunchedStep:
        fetched = outputs.map(self.gpu.fetch)
        return _PendingStep(fetched, self.gpu.mark())
