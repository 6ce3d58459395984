"""The mixture of experts: its routers, and the layouts in which checkpoints store the experts."""

import torch
from torch import Tensor

from model_engine.layers.expert_parallel import ExpertParallel
from model_engine.layers.kernels import LayerKernels
from model_engine.layers.mlp import Mlp
from model_engine.loader.weights import Dim, LinearWeights, WeightLoader, end_to_end
from model_engine.quantization.matrix import Matrix, change_rows, join
from model_engine.spec import (
    GroupedSigmoidRouting,
    InterleavedExperts,
    MoeSpec,
    SeparateExperts,
    SoftmaxRouting,
    StackedExperts,
)
from relay_protocol.errors import SettingsError
from relay_protocol.shard import WHOLE, Shard

_USUAL, _WEIGHT = SeparateExperts(), ".weight"


class Moe:
    """Every rank routes all its tokens. Without `parallel`, it has a part of every expert."""

    def __init__(
        self,
        weights: WeightLoader,
        spec: MoeSpec,
        kernels: LayerKernels,
        parallel: ExpertParallel | None = None,
    ) -> None:
        # Routing is in float32, because rounding there would change which experts run.
        exact = weights.in_float32()
        self.gate: SoftmaxGate | GroupedSigmoidGate
        if isinstance(spec.routing, SoftmaxRouting):
            self.gate = SoftmaxGate(exact, spec, spec.routing, kernels)
        else:
            self.gate = GroupedSigmoidGate(exact, spec, spec.routing, kernels)
        if parallel:
            own = read_experts(weights._replace(shard=WHOLE), spec, parallel.group.shard)
            self.experts = parallel.wrap(
                kernels.experts(*own, spec.expert.activation), spec, weights
            )
        else:
            self.experts = kernels.experts(*read_experts(weights, spec), spec.expert.activation)
        self.shared_experts = spec.shared and Mlp(weights, spec.shared, kernels)
        self.shared_gate = None
        if spec.shared_gate:
            gate = weights.unquantized().linear(weights.hidden, {"mlp.shared_expert_gate": Dim(1)})
            self.shared_gate = kernels.linear(gate)
        self._sigmoid = kernels.sigmoid

    def __call__(self, x: Tensor) -> Tensor:
        routed = self.experts(x, *self.gate(x.float()))
        if not self.shared_experts:
            return routed
        shared = self.shared_experts(x)
        if self.shared_gate:
            shared = shared * self._sigmoid(self.shared_gate(x))
        return routed + shared


class SoftmaxGate:
    def __init__(
        self, weights: WeightLoader, spec: MoeSpec, routing: SoftmaxRouting, kernels: LayerKernels
    ) -> None:
        outputs = {spec.router_name: Dim(spec.experts)}
        self._logits = kernels.linear(weights.linear(weights.hidden, outputs, routing.bias))
        self._top_k, self._normalize = spec.top_k, routing.normalize

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        logits = self._logits(x)
        best, chosen = logits.topk(self._top_k)
        return chosen, best.softmax(1) if self._normalize else logits.softmax(1).gather(1, chosen)


class GroupedSigmoidGate:
    """A learned bias balances the load. It affects the choice of experts, but not their weights."""

    def __init__(
        self,
        weights: WeightLoader,
        spec: MoeSpec,
        routing: GroupedSigmoidRouting,
        kernels: LayerKernels,
    ) -> None:
        experts = Dim(spec.experts)
        self._logits = kernels.linear(weights.linear(weights.hidden, {spec.router_name: experts}))
        self._bias = weights.read(f"{spec.router_name}.e_score_correction_bias", experts)
        self._top_k, self._routing, self._sigmoid = spec.top_k, routing, kernels.sigmoid

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their weights."""
        scores = self._sigmoid(self._logits(x))
        chosen = self._within_best_groups(scores + self._bias).topk(self._top_k).indices
        weights = scores.gather(1, chosen)
        if self._routing.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return chosen, weights * self._routing.scale

    def _within_best_groups(self, scores: Tensor) -> Tensor:
        """Rule out the other groups' experts. A group scores the sum of its two best."""
        groups, kept = self._routing.groups, self._routing.top_groups
        if kept == groups:
            return scores
        by_group = scores.view(len(scores), groups, -1)
        worst = by_group.topk(2).values.sum(2).topk(groups - kept, largest=False).indices
        members = worst[:, :, None].expand(-1, -1, by_group.shape[2])
        return by_group.scatter(1, members, -torch.inf).flatten(1)


def read_experts(
    weights: WeightLoader, spec: MoeSpec, holder: Shard = WHOLE
) -> tuple[LinearWeights, LinearWeights]:
    """The gate and up projections, and the down projections, of `holder`'s share of the experts."""
    experts = weights._replace(shard=holder).split(spec.experts)
    match spec.layout:
        case SeparateExperts():
            return _read_separate(weights, spec, experts, spec.layout)
        case StackedExperts() if weights.has_matrix(_USUAL.down.format(0)):
            return _read_separate(weights, spec, experts, _USUAL)
        case StackedExperts():
            return _read_stacked(weights, spec, experts, spec.layout)
        case InterleavedExperts():
            return _read_interleaved(weights, spec, experts, spec.layout)


def _read_separate(
    weights: WeightLoader, spec: MoeSpec, experts: Dim, names: SeparateExperts
) -> tuple[LinearWeights, LinearWeights]:
    inner, numbers = weights.split_mlp(spec.expert.size), range(experts.size)[experts.kept]

    def stack(inputs: Dim, outputs: Dim, *projections: str) -> LinearWeights:
        modules = ({name.format(i): outputs for name in projections} for i in numbers)
        matrices = [weights.linear(inputs, each).weight for each in modules]
        if any(not isinstance(x, Tensor) and x.order is not None for x in matrices):
            raise SettingsError("experts in activation order (g_idx) are not supported")
        return LinearWeights(join(matrices, torch.stack))

    hidden = weights.hidden
    return stack(hidden, inner, names.gate, names.up), stack(inner, hidden, names.down)


def _read_stacked(
    weights: WeightLoader, spec: MoeSpec, experts: Dim, names: StackedExperts
) -> tuple[LinearWeights, LinearWeights]:
    hidden, inner = weights.hidden, weights.split_mlp(spec.expert.size)
    suffix = _WEIGHT if names.down.endswith(_WEIGHT) else ""
    halves = [
        weights.matrix(names.gate_up.removesuffix(_WEIGHT), experts, half, hidden, suffix=suffix)
        for half in end_to_end([inner, inner])
    ]
    down = weights.matrix(names.down.removesuffix(_WEIGHT), experts, hidden, inner, suffix=suffix)
    return LinearWeights(join(halves, lambda parts: torch.cat(parts, 1))), LinearWeights(down)


def _read_interleaved(
    weights: WeightLoader, spec: MoeSpec, experts: Dim, names: InterleavedExperts
) -> tuple[LinearWeights, LinearWeights]:
    hidden = weights.hidden
    inner, pairs = weights.split_mlp(spec.expert.size), weights.split_mlp(spec.expert.size, 2)

    def gates_first(outputs: Tensor) -> Tensor:
        return torch.cat([outputs[:, 0::2], outputs[:, 1::2]], 1).contiguous()

    def read(name: str, outputs: Dim, inputs: Dim) -> Matrix:
        """A quantized checkpoint has the outputs first, as other layouts do."""
        if (stored := weights.stored_quantized(name, experts, outputs, inputs)) is not None:
            return stored
        return weights.quantized(weights.read(name, experts, inputs, outputs).mT.contiguous())

    gate_up = change_rows(read(names.gate_up, pairs, hidden), gates_first)
    down = read(names.down, hidden, inner)
    gate_up_bias = down_bias = None
    if spec.expert.bias:
        gate_up_bias = gates_first(weights.read(f"{names.gate_up}_bias", experts, pairs))
    if spec.expert.bias and weights.shard.leads:
        down_bias = weights.read(f"{names.down}_bias", experts, hidden)
    return LinearWeights(gate_up, gate_up_bias), LinearWeights(down, down_bias)
