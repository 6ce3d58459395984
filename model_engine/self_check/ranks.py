"""The collectives between a worker's ranks, against what each rank can work out alone."""

from functools import partial

import torch

from model_engine.plan import Plan
from model_engine.self_check.checker import Checker
from model_engine.self_check.compare import TOLERANCES, require_close
from model_engine.self_check.inputs import RandomInputs


def require_collectives(plan: Plan, checker: Checker) -> None:
    """Call this before any other check, because the ranks use an all-reduce to agree on those."""
    if plan.ranks.shard.ranks > 1:
        path = "nccl" if plan.device.type == "cuda" else "gloo"
        checker.require("collectives", path, partial(_check_collectives, plan))


def _check_collectives(plan: Plan) -> None:
    (rank, ranks), inputs = plan.ranks.shard, RandomInputs(plan)
    for tokens in (1, 512):  # NCCL picks its protocol by the size.
        parts = inputs.normal(ranks, tokens, plan.config.hidden_size)
        total = plan.ranks.total(parts[rank].clone())
        require_close("an all-reduce", total, parts.float().sum(0), TOLERANCES[plan.dtype])
        gathered = plan.ranks.all_gather(parts[rank])
        require_close("an all-gather", gathered, torch.cat(parts.unbind(), dim=1), 0)
