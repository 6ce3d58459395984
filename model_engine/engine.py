"""Builds the engine that suits a worker's device."""

from pathlib import Path

import torch

from model_engine.kernels import Kernels
from model_engine.model import Transformer
from model_engine.plan import Plan
from model_engine.runner import Runner
from model_engine.step import Engine, Seat
from relay_protocol.settings import Settings


def load_engine(path: Path, settings: Settings, seat: Seat) -> Engine:
    """Load the model in the folder `path`, and allocate its KV pool."""
    plan = Plan.of(path, settings, seat)
    return reference_engine(plan)


def reference_engine(plan: Plan) -> Runner:
    """Plain torch: slow, and the standard that the tuned backends are tested against."""
    torch.set_num_threads(plan.seat.threads)
    model = Transformer(plan.weights, plan.max_context, Kernels())
    return Runner(plan, model, plan.allocate_pool())
