"""The gated MLP."""

from torch import Tensor

from model_engine.layers.kernels import LayerKernels
from model_engine.loader.weights import LinearWeights, WeightLoader
from model_engine.quantization.matrix import join
from model_engine.spec import MlpSpec


class Mlp:
    def __init__(self, weights: WeightLoader, spec: MlpSpec, kernels: LayerKernels) -> None:
        """`weights` are those of the whole layer."""
        weights = weights.module(spec.name)
        inner, hidden = weights.split_mlp(spec.size), weights.hidden
        if spec.fused:
            halves = weights.matrix_parts("input_linear", [inner, inner], hidden)
            gate_up, down = LinearWeights(join(halves)), "output_linear"
        else:
            gate_up = weights.linear(hidden, {"gate_proj": inner, "up_proj": inner}, spec.bias)
            down = "down_proj"
        self.gate_up_proj = kernels.gated_linear(gate_up, spec.activation)
        self.down_proj = kernels.linear(weights.reduced_linear(inner, down, spec.bias))

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x))
