"""Finds out what an attached server is and what it can do, and makes a worker of it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from msgspec import Struct, field, structs
from packaging.version import InvalidVersion, Version
from tokenizers import Tokenizer

from engine_adapter.adapter import POLL_SECONDS, Adapter
from engine_adapter.client import EngineClient, KeyRefusedError
from engine_adapter.completions import (
    LlamaCppCompletions,
    ServedModel,
    ServedModels,
    TextCompletions,
    VllmCompletions,
)
from engine_adapter.config import AdapterConfig
from engine_adapter.urls import API_KEY_VARIABLE
from engine_adapter.vllm.metrics import read_metrics
from kv_cache.hashes import blocks_for
from model_engine.loader.checkpoint import revision
from relay_protocol.errors import (
    InvalidRequestError,
    KvRelayError,
    SettingsError,
    UnavailableError,
)
from relay_protocol.logs import fields
from relay_protocol.settings import StepLimits
from relay_protocol.views import ATTACHED, Capabilities

log = logging.getLogger(__name__)

_NAMES = {"vllm": "vLLM", "llamacpp": "llama.cpp", "sglang": "SGLang"}  # by `owned_by`
_UNSUPPORTED_BY_VLLM = ["adaptive_sampling", "priority"]
_UNSUPPORTED_IN_TEXT = ["logprobs", "prompt_logprobs", "min_tokens", "stop_token_ids", "cache_salt"]
_ASSUMED_CONTEXTS = 16  # the size of a cache, in whole contexts, if its server does not say
_SAMPLE_TEXT = "The router compares these tokens with the server's: 12345, naïve, x = f(y)."


class _SlotSettings(Struct):
    n_ctx: int | None = None


class _LlamaCppProperties(Struct):
    total_slots: int | None = None
    default_generation_settings: _SlotSettings = field(default_factory=_SlotSettings)


class _ServerVersion(Struct):
    version: str


class _TokenizedText(Struct):
    tokens: list[int]


@asynccontextmanager
async def attach(
    config: AdapterConfig, url: str, api_key: str | None, waits: bool
) -> AsyncIterator[Adapter]:
    """With `waits`, a server that cannot be reached is waited for, however long that takes."""
    settings = config.settings.worker
    async with EngineClient(f"the server at {url}", url, api_key) as client:
        try:
            served = await _find_model(client, config, waits)
            async with asyncio.timeout(settings.step_timeout):
                await _check_tokenizer(client, config, served)
                adapter = await _make_adapter(client, config, served)
        except TimeoutError:
            raise UnavailableError(f"{client.name} gave no completion in --step-timeout") from None
        except KeyRefusedError as error:
            raise SettingsError(f"{error}. Put its key in {API_KEY_VARIABLE}") from None
        except InvalidRequestError as error:
            raise SettingsError(f"a trial prompt of token ids was refused: {error}") from None
        # Callers may see errors from here on, and need not learn the server's address.
        client.name = f"{adapter.hello.capabilities.engine} behind {config.name}"
        yield adapter


async def _find_model(client: EngineClient, config: AdapterConfig, waits: bool) -> ServedModel:
    """The listed model that has one of our model's names, or else the first."""
    timeout, began = config.settings.worker.worker_timeout, time.monotonic()
    has_warned = False
    while True:
        try:
            listed = await asyncio.wait_for(client.call("/v1/models", ServedModels), timeout)
            break
        except (UnavailableError, TimeoutError) as error:
            cause = str(error) or f"{client.name} does not answer"
        if not waits and time.monotonic() - began > timeout:
            raise UnavailableError(cause)
        if waits and not has_warned:
            log.warning("waiting for the server to come back", extra=fields(cause=cause))
            has_warned = True
        await asyncio.sleep(POLL_SECONDS / 2)
    if not listed.data:
        raise SettingsError(f"{client.name} lists no model")
    model = config.settings.model
    ours = (each for each in listed.data if each.id in (model.name, model.name_or_path))
    return next(ours, listed.data[0])


async def _check_tokenizer(
    client: EngineClient, config: AdapterConfig, served: ServedModel
) -> None:
    """Prompts go as token ids, so a server with another tokenizer would answer with nonsense."""
    body = {"model": served.id, "prompt": _SAMPLE_TEXT, "content": _SAMPLE_TEXT}
    try:
        theirs = await client.call(
            "/tokenize", _TokenizedText, body | {"add_special_tokens": False}
        )
    except KvRelayError:
        return  # OpenAI's API has no such route, but vLLM, SGLang and llama.cpp do.
    tokenizer = Tokenizer.from_file(str(config.folder / "tokenizer.json"))
    ours = tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False).ids[1:]
    if theirs.tokens[-len(ours) :] != ours:  # Servers differ in how they begin a text.
        raise SettingsError(
            f"{client.name} serves {served.id!r:.80}, whose tokenizer is not that of"
            f" {config.settings.model.name_or_path}"
        )


async def _make_adapter(
    client: EngineClient, config: AdapterConfig, served: ServedModel
) -> Adapter:
    settings, engine = config.settings.worker, await _choose_api(client, config, served)
    limits = StepLimits.of(settings, gpu=True)
    context, cache_tokens = served.max_model_len or config.model.max_position_embeddings, None
    with suppress(KvRelayError):  # A proxy may pass on only the routes under /v1.
        if served.owned_by == "vllm":
            cache_tokens = (await read_metrics(client)).pool_tokens
        elif served.owned_by == "llamacpp":
            properties = await client.call("/props", _LlamaCppProperties)
            context = properties.default_generation_settings.n_ctx or context
            slots = properties.total_slots or 1
            cache_tokens, limits = slots * context, structs.replace(limits, max_batch_size=slots)
    has_token_ids = isinstance(engine, VllmCompletions)
    capabilities = Capabilities(
        engine=_NAMES.get(served.owned_by or "", "an OpenAI-compatible server"),
        handoff="none",
        kv_events=False,
        prefix_fetch=False,
        exact_resume=False,
        own_scheduler=False,
        unsupported_options=_UNSUPPORTED_BY_VLLM + ([] if has_token_ids else _UNSUPPORTED_IN_TEXT),
    )
    blocks = blocks_for(cache_tokens or _ASSUMED_CONTEXTS * context, settings.block_size)
    if settings.kv_blocks and not cache_tokens:
        blocks = settings.kv_blocks
    dtype = config.model.dtype if settings.dtype == "auto" else settings.dtype
    kv_format = config.kv_format(revision(config.folder), dtype, capabilities.engine)
    hello = config.hello(capabilities, kv_format, ATTACHED, blocks, context, limits)
    adapter = Adapter(config, hello, engine)
    await adapter.timer.calibrate(engine)
    return adapter


async def _choose_api(
    client: EngineClient, config: AdapterConfig, served: ServedModel
) -> TextCompletions:
    """Old versions of vLLM give no token ids, and are used as any other server is."""
    parts = client, served.id, config.grammars.token_bytes
    if served.owned_by == "vllm":
        engine = VllmCompletions(*parts)
        if await engine.gives_token_ids():
            if await _mixes_grammar_backends(client):
                await engine.try_grammar()
            return engine
    return (LlamaCppCompletions if served.owned_by == "llamacpp" else TextCompletions)(*parts)


async def _mixes_grammar_backends(client: EngineClient) -> bool:
    """An older vLLM keeps its first grammar's backend, so ours could shut other clients out."""
    try:
        return Version((await client.call("/version", _ServerVersion)).version).release >= (0, 36)
    except (KvRelayError, InvalidVersion):
        return False
