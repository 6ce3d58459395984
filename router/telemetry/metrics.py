"""Prometheus metrics: those that requests add to, and those read from the cluster at a scrape."""

from collections.abc import Callable, Iterator
from operator import attrgetter

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from relay_protocol.views import ClusterView, WorkerView

_SECONDS = [step * 10**power / 1000 for power in range(6) for step in (1, 1.5, 2, 3, 5, 7.5)][:-2]

# A metric's name, its help, and where a `WorkerView` has its value.
_WORKER_GAUGES = [
    ("blocks", "KV blocks in the pool", "blocks.total"),
    ("blocks_in_use", "KV blocks that requests hold", "blocks.in_use"),
    ("blocks_cached", "KV blocks kept only for their prefix", "blocks.cached"),
    ("blocks_quarantined", "KV blocks that a write may still land in", "blocks.quarantined"),
    ("blocks_on_host", "KV blocks swapped to host memory", "blocks.host"),
    ("blocks_on_disk", "KV blocks swapped to disk", "blocks.disk"),
    ("blocks_paged", "Swap slots that sequences longer than the pool hold", "pages"),
    ("state_slots", "Slots for recurrent states", "states.total"),
    ("state_slots_in_use", "State slots that requests hold", "states.in_use"),
    ("state_checkpoints", "State slots kept only as checkpoints", "states.cached"),
    ("booked_tokens", "Prompt tokens routed here and not yet computed", "booked_tokens"),
    ("sequences_waiting", "Sequences waiting for room in the batch or for blocks", "waiting"),
    ("sequences_prefilling", "Sequences whose prompt is being computed", "prefilling"),
    ("sequences_decoding", "Sequences that are generating", "decoding"),
    ("transfers", "KV transfers under way", "transfers"),
]
_WORKER_COUNTERS = [
    ("steps", "Engine steps", "steps"),
    ("preemptions", "Sequences that gave up their blocks, to be recomputed", "preemptions"),
    ("drafted_tokens", "Draft tokens that were verified", "drafted"),
    ("accepted_tokens", "Draft tokens that were accepted", "accepted"),
    ("restored_blocks", "KV blocks brought back from the swap", "restored"),
    ("adapter_loads", "LoRA adapters that were loaded", "adapter_loads"),
    ("encoded_images", "Images that the vision tower has encoded", "encoded_images"),
    ("encode_seconds", "Time spent on those images", "encode_seconds"),
    ("transfer_bytes", "KV bytes written to other workers", "sent_bytes"),
    ("transfer_seconds", "Time with a KV write under way", "send_seconds"),
    ("transfer_mismatches", "Received KV writes that failed their checksum", "mismatches"),
]


class Metrics:
    def __init__(self, view: Callable[[], ClusterView]) -> None:
        registry = self.registry = CollectorRegistry()  # of this router's own requests
        self.cluster = _ClusterCollector(view)  # Every router would report the same.

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "kvrelay", registry=registry)

        def seconds(name: str, text: str, *labels: str) -> Histogram:
            return Histogram(
                name, text, labels, "kvrelay", unit="seconds", registry=registry, buckets=_SECONDS
            )

        self.decisions = counter("decisions", "Routing decisions", "path", "reason")
        self.requests = counter("requests", "Requests that ended", "path", "finish_reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts that were served")
        self.cache_hit_tokens = counter("cache_hit_tokens", "Prompt tokens found in a cache")
        self.generated_tokens = counter("generated_tokens", "Output tokens")
        self.key_requests = counter("key_requests", "A key's requests that ended", "key")
        self.key_prompt_tokens = counter("key_prompt_tokens", "A key's prompt tokens", "key")
        self.key_generated_tokens = counter("key_generated_tokens", "A key's output tokens", "key")
        self.first_token = seconds("time_to_first_token", "From arrival to the first token", "path")
        self.queue = seconds("queue", "From routing until a worker began to compute the prompt")
        self.token_gap = seconds("token_gap", "Between one request's deliveries of tokens")
        self.handoff = seconds("handoff", "From a remote prompt's first token to its promotion")
        self.duration = seconds("request_duration", "From arrival to the end")


class _ClusterCollector(Collector):
    def __init__(self, view: Callable[[], ClusterView]) -> None:
        self._view = view

    def collect(self) -> Iterator[Metric]:
        view, labels = self._view(), ["worker", "role"]
        yield GaugeMetricFamily("kvrelay_ready", "Whether requests can be served", view.ready)
        yield GaugeMetricFamily("kvrelay_in_flight", "Requests queued or running", view.in_flight)
        up = GaugeMetricFamily("kvrelay_worker_up", "Whether the worker is up", labels=labels)
        for worker in view.workers:
            up.add_metric([worker.id, worker.role], worker.state != "lost")
        yield up
        tables = (GaugeMetricFamily, _WORKER_GAUGES), (CounterMetricFamily, _WORKER_COUNTERS)
        for kind, table in tables:
            for name, text, source in table:
                family = kind(f"kvrelay_{name}", text, labels=labels)
                for worker in view.workers:
                    family.add_metric([worker.id, worker.role], attrgetter(source)(worker))
                yield family
        yield _expert_tokens(view.workers)


def _expert_tokens(workers: list[WorkerView]) -> Metric:
    """A series for each layer too would make 15,000 for one DeepSeek worker."""
    text, labels = "Tokens routed to an expert, in all layers", ["worker", "role", "expert"]
    family = CounterMetricFamily("kvrelay_expert_tokens", text, labels=labels)
    for worker in workers:
        if load := worker.experts:
            by_expert = zip(*(layer.tokens for layer in load.layers), strict=True)
            for expert, tokens in enumerate(by_expert, load.first):
                family.add_metric([worker.id, worker.role, str(expert)], sum(tokens))
    return family
