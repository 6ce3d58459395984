"""The gated MLP."""

from torch import Tensor

from model_engine.layers.kernels import LayerKernels
from model_engine.loader.weights import WeightLoader
from model_engine.spec import MlpSpec


class Mlp:
    def __init__(self, weights: WeightLoader, spec: MlpSpec, kernels: LayerKernels) -> None:
        inner = weights.split(spec.size)
        gate_up = weights.linear(weights.hidden, {"gate_proj": inner, "up_proj": inner}, spec.bias)
        self.gate_up_proj = kernels.gated_linear(gate_up, spec.activation)
        self.down_proj = kernels.linear(weights.reduced_linear(inner, "down_proj", spec.bias))

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x))
