"""Expert parallelism: each rank holds some of the experts whole, and the tokens travel to them."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from model_engine.layers.collective import Collective
from model_engine.layers.kernels import Experts
from model_engine.loader.weights import WeightLoader
from model_engine.spec import MoeSpec
from relay_protocol.shard import Shard
from relay_protocol.views import ExpertLayer, ExpertLoad


class ExpertParallel:
    """A model's expert layers, on one of the ranks that share them.

    Every rank must run all of these layers in every step, even if it has no tokens of its own.
    """

    def __init__(self, group: Collective) -> None:
        self.group = group
        self._layers: list[ShardedExperts] = []

    def wrap(self, own: Experts, spec: MoeSpec, weights: WeightLoader) -> Experts:
        """Add the next layer, of which this rank has the experts in `own`."""
        self._layers.append(layer := ShardedExperts(own, spec, weights, self.group))
        return layer

    def serve_other_ranks(self) -> None:
        """This is the forward pass of a rank that has no rows."""
        for layer in self._layers:
            layer(*layer.no_tokens)

    def load(self) -> ExpertLoad:
        layers = [ExpertLayer(layer.counts.tolist()) for layer in self._layers]
        return ExpertLoad(self._layers[0].counted.start, layers)


class ShardedExperts:
    """`Experts` that send each token to its chosen experts, and add up the results that return.

    Tensor-parallel ranks have the same tokens, so each sends a part of them and returns zeros for
    the rest. The all-reduce that follows every MLP then joins the parts.
    """

    def __init__(
        self, own: Experts, spec: MoeSpec, weights: WeightLoader, group: Collective
    ) -> None:
        self._own, self._group, self._dtype = own, group, weights.dtype
        self._tp, self._experts = weights.shard, spec.experts
        rank, ranks = group.shard
        self._parts = [Shard(each, ranks).part(spec.experts) for each in range(ranks)]
        # A data-parallel rank's leader reports the load on its followers' experts too.
        first = rank - self._tp.rank
        self.counted = range(self._parts[first].start, self._parts[first + self._tp.ranks - 1].stop)
        self.counts = np.zeros(len(self.counted), np.int64)
        x = torch.empty(0, weights.model.hidden_size, dtype=weights.dtype, device=weights.device)
        chosen = x.new_empty(0, spec.top_k, dtype=torch.int64)
        self.no_tokens = x, chosen, chosen.float()

    def __call__(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        rank, ranks = self._tp
        own = slice(len(x) * rank // ranks, len(x) * (rank + 1) // ranks)
        results = self._exchange(x[own].to(self._dtype), chosen[own]) * weights[own, :, None]
        output = torch.zeros_like(x)
        # Torch's own sum may choose its order by the batch's shape, which would change the bits.
        output[own] = reduce(torch.add, results.unbind(1))
        return output

    def _exchange(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Each chosen expert's result: [token, top_k, hidden]."""
        group, rank = self._group, self._group.shard.rank
        experts, order = chosen.flatten().sort(stable=True)
        # The host needs the sizes, so a CUDA graph cannot hold this layer.
        counts = group.all_gather(experts.bincount(minlength=self._experts)).cpu().numpy()
        counts = counts.reshape(-1, self._experts)  # [sender, expert]
        arriving = counts[:, self._parts[rank]]
        sent = [int(counts[rank, part].sum()) for part in self._parts]
        received = arriving.sum(1).tolist()
        self.counts += counts[:, self.counted].sum(0)

        rows = group.all_to_all(x[order // chosen.shape[1]], sent, received)
        if len(rows):
            ids = torch.arange(arriving.shape[1]).repeat(len(arriving))
            ids = ids.repeat_interleave(torch.from_numpy(arriving.flatten())).to(x.device)
            rows = self._own(rows, ids[:, None], torch.ones(len(rows), 1, device=x.device))
        returned = group.all_to_all(rows.to(self._dtype), received, sent)
        results = torch.empty_like(returned).index_copy_(0, order, returned)
        return results.view(*chosen.shape, x.shape[1])
