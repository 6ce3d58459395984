"""Trained drafters on the GPU engine, whose graphs must leave them the states that they read."""

import pytest
import torch

from model_engine.backends.gpu.engine import gpu_engine
from relay_protocol.requests import Request, SamplingParams
from relay_protocol.settings import WorkerSettings
from tests.model_engine.backends.gpu.script import SMALL, config_on
from tests.model_engine.tiny import generate, load, random_tokens
from tests.support.drafters import DFlashReference, MtpReference, assert_match, serve_offline


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "options"),
    [
        (MtpReference, {}),
        (DFlashReference, {"drafter": {"num_key_value_heads": 1, "block_size": 3}}),
    ],
)
def test_drafts_match_transformers(tmp_path, device, gpu, unchecked, write, options):
    reference = write(tmp_path, "llama", **options)
    settings = reference.settings | {"num_drafts": 2, "adaptive_drafts": False, "max_batch_size": 3}
    settings["max_prefill_tokens"] = 8
    engine = gpu_engine(config_on(device, tmp_path, **settings), gpu)
    assert engine.graphs and engine.piecewise
    engine.pool.fill_(torch.nan)
    request = Request("", random_tokens(10), SamplingParams(max_tokens=5))
    (reply,), rounds = serve_offline(engine, WorkerSettings(**SMALL | settings), [request])
    assert reply == generate(load(tmp_path), request.prompt, 5)
    assert_match(reference, [each._replace(logits=each.logits.cpu()) for each in rounds])
