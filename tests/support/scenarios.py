"""Random small clusters and requests, made to collide: tiny pools and shared prefixes."""

import itertools
import math
import random
from contextlib import contextmanager
from unittest.mock import patch

from msgspec import structs

from relay_protocol.guidance import GuidedParams, ThinkingParams, TokenLimits
from relay_protocol.requests import Adapter, Image, Request, SamplingParams
from router.requests import repricing
from router.scheduling import cost_model
from tests.support.toy import TOYS, expected_output
from tests.support.virtual import output_of


def random_settings(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 2, 4, 4, 8])
    settings = {
        "prefill": rng.choice([0, 1, 1, 2]),
        "decode": rng.choice([1, 1, 2]),
        "disagg": rng.choice(["auto", "auto", "isl-bounding", "always", "isl-or-load"]),
        "prefill_busy_threshold": 1.0,
        "routing": rng.choice(["auto", "auto", "kv", "round-robin"]),
        "scheduler": rng.choice(["fifo", "slai", "slai"]),
        "itl_target": rng.choice([1.0, 100.0]),
        "overlap": rng.random() < 0.5,
        "block_size": size,
        "kv_blocks": rng.choice([48, 64, 400]) // size,
        "max_batch_size": rng.choice([2, 8]),
        "max_prefill_tokens": rng.choice([3, 8, 64]),
        "verify_transfers": rng.random() < 0.3,
        "speculative": rng.choice(
            ["off", "off", *_with_drafter(seed, "", "prompt-lookup,shared-lookup,")]
        ),
        "adaptive_drafts": rng.random() < 0.3,
        "shared_lookup_mib": 1,
        "swap_host_mib": rng.choice([0, 0, 2, 16]),
        "swap_disk_mib": rng.choice([0, 0, 16]),
        "model": rng.choice(["toy", "toy-hybrid", *TOYS]),
        "state_slots": rng.choice([2, 5, 16, 64]),
        "two_phase_prefill": rng.random() < 0.3,
        "max_loras": rng.choice([1, 2, 8]),
    }
    if seed % 5 == 4:  # Most replies and many prompts then outgrow the pool.
        host, disk = rng.choice([(96, 0), (400, 0), (64, 64), (0, 96)])
        settings |= {"swap_host_mib": host // size, "swap_disk_mib": disk // size}
        settings |= {"kv_blocks": 24 // size, "max_prefill_tokens": 3}
        settings |= {"model": rng.choice(["toy", "toy", "toy-state", "toy-hybrid", "toy-windows"])}
    return settings


def _with_drafter(seed, *lookups):
    return [before + ("draft", "mtp", "dflash")[seed % 3] for before in lookups]


def random_request(rng, name):
    stem = [rng.randrange(3)] * rng.choice([0, 8, 16, 24])
    tail = [rng.randrange(50) for _ in range(rng.choice([0, 0, 1, 3, 8]) or not stem)]
    sampling = SamplingParams(
        max_tokens=rng.choice([1, 2, 9, 40]),
        seed=rng.randrange(3),
        temperature=1.0,
        n=rng.choice([1, 1, 1, 4]),
        eos_token_ids=frozenset({0, 1}),
        prompt_logprobs=rng.choice([None, None, None, 0]),
    )
    guidance = random_guidance(rng) if rng.random() < 0.3 else None
    request = Request(
        name, stem + tail, sampling, priority=rng.choice([0, 0, 1]), guidance=guidance
    )
    if rng.random() < 0.1:
        request = structs.replace(request, adapter=toy_adapter(rng.randint(1, 3)))
    return with_images(request, rng) if stem and rng.random() < 0.1 else request


def toy_adapter(key):
    return Adapter(f"adapter-{key}", "", None, key, 10**6)


def with_images(request, rng):
    """Prompts that differ only in their images, or in having none, have the same tokens."""
    runs = rng.choice([[[(1, 4)]], [[(0, 3), (5, 8)]], [[(1, 3)], [(5, 8)]]])
    prompt, is_bidirectional = (
        list(request.prompt),
        request.prompt[0] == 0 and len(request.prompt) < 24,
    )
    for start, stop in itertools.chain(*runs):
        prompt[start:stop] = [49] * (stop - start)
    images = [Image(rng.randint(60, 61), own, None, is_bidirectional) for own in runs]
    images = images if rng.random() < 0.8 else []
    files = {image.key: bytes([image.key]) for image in images}
    return structs.replace(request, prompt=prompt, images=images, image_files=files)


def random_guidance(rng):
    grammars = [None, None, r"start: /([\x05-\x09][\x0a-\x0c]){2,12}/", r"start: /(\x05\x06)+\x07/"]
    thinking = ThinkingParams(2, 3, begun=rng.random() < 0.5, budget=rng.choice([None, 0, 5]))
    # These limits bind under each grammar, but always leave it a way to go on.
    allowed = (2**24 - 1 - 2**9).to_bytes(3, "little")
    bad_words = ((8,), (5, 11), (6, 10, 7), *((token, token + 1) for token in range(13, 40)))
    limits = [TokenLimits(allowed), TokenLimits(None, bad_words), TokenLimits(allowed, bad_words)]
    return GuidedParams(
        rng.choice(grammars),
        rng.choice([None, thinking]),
        watchdog=rng.random() < 0.5,
        adaptive=rng.random() < 0.4,
        limits=rng.choice([None, None, None, *limits]),
    )


@contextmanager
def moving_always_pays():
    """Toy prompts are too short to be worth a fetch, an early handover or another worker."""
    with (
        patch.object(cost_model, "_cheapest", lambda *plans: plans[-1]),
        patch.multiple(repricing, _MIN_WAIT=0.0, _MIN_GAIN=-math.inf),
    ):
        yield


def check_output(req, whole, earlier=()):
    """Nothing wrong, repeated or skipped; and if `whole`, nothing missing from the end.

    `earlier` has the tokens that came through other routers.
    """
    request = req.request
    for choice in range(request.sampling.n):
        got = [token.id for token in earlier if token.choice == choice] + output_of(req, choice)
        wanted = expected_output(request, choice)
        assert got == (wanted if whole else wanted[: len(got)]), f"{request.id} got wrong tokens"
    if request.sampling.prompt_logprobs is not None and req.unread:
        positions = [-entry.logprob for entry in req.prompt_logprobs]
        assert positions == list(range(1, len(request.prompt)))
    assert req.generated == len(req.unread) + len(earlier)
    assert req.receipt.cached_tokens < len(request.prompt)
