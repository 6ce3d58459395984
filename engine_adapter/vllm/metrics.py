"""The figures that kvrelay reads from vLLM's Prometheus metrics."""

from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from engine_adapter.client import EngineClient
from relay_protocol.errors import KvRelayError

_CONFIG = "vllm:cache_config_info"
_FIGURES = (
    "vllm:kv_cache_usage_perc",
    "vllm:num_preemptions_total",
    "vllm:nixl_bytes_transferred_sum",
    "vllm:nixl_xfer_time_seconds_sum",
    "vllm:nixl_num_failed_transfers_total",
)


class VllmMetrics(NamedTuple):
    pool_tokens: int
    block_size: int
    pool_usage: float  # the share of the blocks that requests and leases hold
    preemptions: float  # This and the fields below count from vLLM's start.
    pulled_bytes: float
    pull_seconds: float
    failed_pulls: float


async def read_metrics(client: EngineClient) -> VllmMetrics:
    lines = (await client.read("/metrics")).decode(errors="replace").splitlines()
    # The whole page has a thousand lines, and parsing it would delay tokens.
    wanted = "\n".join(line for line in lines if line.startswith((_CONFIG, *_FIGURES)))
    totals, config = defaultdict[str, float](float), dict[str, str]()
    try:
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                totals[sample.name] += sample.value
                config = sample.labels if sample.name == _CONFIG else config
        blocks, size = int(config["num_gpu_blocks"]), int(config["block_size"])
    except (KeyError, ValueError):
        raise KvRelayError(f"{client.name} does not give its pool's size in {_CONFIG}") from None
    tokens = blocks * size
    if (stated := config.get("kv_cache_size_tokens", "")).isdigit():
        tokens = min(tokens, int(stated))  # A hybrid model's token has a slot in several blocks.
    usable = tokens - size  # vLLM keeps one block for padding.
    return VllmMetrics(usable, size, *(totals[name] for name in _FIGURES))
