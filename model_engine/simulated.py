"""An engine that runs no model. A step takes about as long as on a GPU, and invents its tokens."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch

from model_engine.loader.config import load_spec
from model_engine.step import Step, StepResult
from relay_protocol.messages import KvFormat
from relay_protocol.requests import Adapter, Logprobs
from relay_protocol.settings import StepLimits, WorkerSettings
from relay_protocol.step_time import TYPICAL_ON_GPU
from relay_protocol.views import SelfCheck

_POOL_TOKENS = 2**20


@dataclass(slots=True)
class _SimulatedStep:
    until: float
    draw: Callable[[], StepResult]  # called late, because a row's constraint may come after launch

    def result(self) -> StepResult:
        outcome = self.draw()
        if (left := self.until - time.monotonic()) > 0:
            time.sleep(left)
        return outcome


class SimulatedEngine:
    """Its KV pool has one byte for each token, which real transfers move and nothing reads."""

    drafter = None

    paging = None

    def __init__(self, path: Path, settings: WorkerSettings) -> None:
        config, size = load_spec(path, settings.model_impl), settings.block_size
        self.pool = torch.zeros(settings.kv_blocks or _POOL_TOKENS // size, size, dtype=torch.uint8)
        self.format = KvFormat("simulated", "uint8", size, "simulated", size)
        self.states, self.kv_heads, self.state_heads = torch.empty(0), 1, 0
        self.self_check = SelfCheck()
        self.limits = StepLimits.of(settings, gpu=True)
        self.max_context = config.context(settings)
        self._time_scale = settings.simulated_time_scale
        # Special tokens and raw bytes sit at the ends of a vocabulary.
        self._words = range(config.vocab_size // 4, config.vocab_size // 2)
        self._vocab_size = config.vocab_size
        self._free_at = 0.0

    def launch(self, step: Step) -> _SimulatedStep:
        seconds = self._time_scale * TYPICAL_ON_GPU.predict(step.work)
        self._free_at = max(self._free_at, time.monotonic()) + seconds
        return _SimulatedStep(self._free_at, partial(self._draw, step))

    def load_adapter(self, adapter: Adapter, evicted: int | None = None) -> None:
        """No adapter changes an invented token."""

    def expert_load(self) -> None:
        """It has no experts."""

    def _draw(self, step: Step) -> StepResult:
        result = StepResult([])
        for index, row in enumerate(step.rows):
            sampling = row.sampling
            words = self._allowed(row.constraint.allowed if row.constraint else None)
            for choice in row.choices:
                token = int(words[hash((sampling.seed, choice, row.stop)) % len(words)])
                if sampling.logprobs is not None:
                    result.logprobs[len(result.tokens)] = _certain(token, sampling.logprobs)
                result.tokens.append(token)
            if row.scored:
                scored = row.tokens[row.start + 1 : min(row.stop + 1, row.prompt_length)]
                result.scores[index] = [_certain(t, sampling.prompt_logprobs) for t in scored]
        return result

    def _allowed(self, mask: bytes | None) -> range | npt.NDArray[np.intp]:
        if mask is None:
            return self._words
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        allowed = np.flatnonzero(bits[: self._vocab_size])
        return allowed if len(allowed) else self._words  # Guided decoding reports a dead end.


def encode_nothing(data: bytes) -> torch.Tensor:
    """An `EncodeImage`. No image changes an invented token."""
    return torch.empty(0)


def _certain(token: int, alternatives: int | None) -> Logprobs:
    """Logprobs with as many alternatives as were asked for, so replies have their real size."""
    others = [(other, -20 - other / 7) for other in range(alternatives or 0) if other != token]
    return Logprobs(0.0, [(token, 0.0), *others][: alternatives or 0])
