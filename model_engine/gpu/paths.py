"""Chooses a GPU engine's kernels and graphs. Each serves only if it passes the self-check."""

from model_engine.gpu.card import Card
from model_engine.gpu.graphs import DecodeGraphs
from model_engine.gpu.piecewise import PiecewiseGraphs
from model_engine.gpu.runner import GpuRunner
from model_engine.kernels import Kernels
from model_engine.model import Transformer
from model_engine.plan import Plan
from model_engine.sampler import SamplingKernels
from model_engine.self_check import kernels as checks
from model_engine.self_check.checker import PLAIN, Checker
from model_engine.self_check.forward import check_replay
from model_engine.self_check.inputs import batch_of

MAX_HEAD_DIM = 256  # attention's tiles for a wider head would not fit in shared memory
_PARTS = "norm", "activation", "rope", "attention", "sampling", "penalties"
_PLAIN_KERNELS, _PLAIN_SAMPLING = Kernels(), SamplingKernels()


def choose_kernels(plan: Plan, card: Card, checker: Checker) -> tuple[Kernels, SamplingKernels]:
    obstacle = _obstacle_to_triton(plan, card)
    if not plan.ranks.least(int(obstacle is None)):
        checker.fall_back(f"plain torch serves, because {obstacle or 'another rank lacks Triton'}")
        for part in _PARTS:
            checker.use(part, PLAIN)
        return _PLAIN_KERNELS, _PLAIN_SAMPLING

    from model_engine.gpu import gumbel, penalties, pointwise  # These import Triton.
    from model_engine.gpu.attention_backends import attention_backends

    plain, choose = _PLAIN_KERNELS, checker.choose
    kernels = Kernels(
        choose("norm", {"triton": pointwise.add_norm}, plain.add_norm, checks.check_add_norm),
        choose("activation", {"triton": pointwise.gated}, plain.gated, checks.check_gated),
        choose("rope", {"triton": pointwise.rope_store}, plain.rope_store, checks.check_rope_store),
        choose(
            "attention", attention_backends(plan, card), plain.attention, checks.check_attention
        ),
    )
    pick, penalize = _PLAIN_SAMPLING
    return kernels, SamplingKernels(
        choose("sampling", {"triton": gumbel.gumbel_max}, pick, checks.check_sampling),
        choose("penalties", {"triton": penalties.penalize}, penalize, checks.check_penalties),
    )


def capture_graphs(runner: GpuRunner, model: Transformer, checker: Checker) -> None:
    """Give the runner each kind of graph that its kernels allow, and that replays correctly."""
    plan, card, pool = runner.plan, runner.card, runner.pool
    checker.use("mixed steps", "eager")
    # Graphs are padded, and plain torch would store the padding's KV.
    can_pad = model.kernels.rope_store is not _PLAIN_KERNELS.rope_store

    def capture_piecewise() -> None:
        runner.pieces = pieces = PiecewiseGraphs(plan, card, model, pool)
        check_replay(plan, model, pool, lambda rows: pieces.run(batch_of(plan, rows, 1)), False)

    def capture_decodes() -> None:
        runner.graphs = graphs = DecodeGraphs(plan, card, model, pool, runner.tables)
        check_replay(plan, model, pool, lambda rows: graphs.run(rows, pool[:0]), True)

    if can_pad and not checker.passes("mixed steps", "piecewise graphs", capture_piecewise):
        runner.pieces = None
        card.release_graphs()
    checker.use("decode steps", "piecewise graphs" if runner.pieces else "eager")
    can_capture = can_pad and model.kernels.attention.capturable
    if can_capture and not checker.passes("decode steps", "full graphs", capture_decodes):
        runner.graphs = None


def _obstacle_to_triton(plan: Plan, card: Card) -> str | None:
    if card.capability < (8, 0):
        return "the Triton kernels need a GPU of compute capability 8.0 (Ampere) or later"
    if plan.config.head_dim > MAX_HEAD_DIM:
        return f"the Triton kernels take a head_dim of at most {MAX_HEAD_DIM}"
    try:
        card.start_triton()
    except Exception as error:  # what Triton raises depends on which part is missing
        return f"Triton, which needs a C compiler and Python's headers, did not start: {error!r}"
    return None
