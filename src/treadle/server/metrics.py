"""The Prometheus metrics that `/metrics` reports."""

import itertools
from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

import treadle
from treadle.server.registry import ModelRegistry

_SECONDS = [float(f"{digit}e{power}") for power in range(-3, 3) for digit in (1, 2.5, 5)]
_MIB = 2**20
# Each is a name, its field in `treadle.Stats`, a factor and a description.
_GAUGES = (
    ("requests_running", "active", 1, "Sequences in the batch."),
    ("requests_waiting", "waiting", 1, "Sequences in the queue."),
    ("pages", "pool_pages", 1, "Pages in the KV pool."),
    ("pages_free", "free_pages", 1, "Pages that no request holds."),
    ("pages_cached", "cached_pages", 1, "Free pages that hold a prefix."),
    ("state_slots", "state_slots", 1, "Slots for recurrent states."),
    ("state_slots_free", "free_state_slots", 1, "State slots that no request holds."),
    ("pool_bytes", "pool_mib", _MIB, "The size of the KV pool."),
    ("gpu_memory_bytes", "device_memory_mib", _MIB, "GPU memory in use."),
    ("gpu_memory_total_bytes", "device_memory_total_mib", _MIB, "All of the GPU's memory."),
    ("gpu_utilization_ratio", "device_utilization", 1, "The share of time that the GPU is busy."),
)
_COUNTS = (
    ("steps", "steps", 1, "Steps of the engine."),
    ("preemptions", "preemptions", 1, "Sequences that had to give up their pages."),
    ("drafted_tokens", "drafted_tokens", 1, "Tokens guessed by speculation."),
    ("accepted_tokens", "accepted_tokens", 1, "Guesses that stood."),
    ("drafting_steps", "drafting_steps", 1, "Steps that checked any guesses."),
)


class ServerMetrics:
    """Counts HTTP responses and replies, and reads each engine's statistics when it is scraped."""

    def __init__(self, models: ModelRegistry) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._registry.register(_EngineCollector(models))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"treadle_{name}", meaning, labels, registry=self._registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"treadle_{name}_seconds",
                meaning,
                ["model"],
                buckets=_SECONDS,
                registry=self._registry,
            )

        self._responses = counter("http_requests", "HTTP requests.", "route", "status")
        self._replies = counter("replies", "Replies that ended.", "model", "finish_reason")
        self._prompt = counter("prompt_tokens", "Tokens of prompts.", "model")
        self._cached = counter("cached_tokens", "Prompt tokens found in the cache.", "model")
        self._generated = counter("generated_tokens", "Tokens of replies.", "model")
        self._first = seconds("time_to_first_token", "From arrival to the first token.")
        self._between = seconds("time_between_tokens", "From one token to the next.")
        self._total = seconds("request_duration", "From arrival to the last token.")
        for name in models.names:  # a series that starts at zero has a rate from its first request
            for family in (self._prompt, self._cached, self._generated):
                family.labels(name)
            for histogram in (self._first, self._between, self._total):
                histogram.labels(name)

    def count_response(self, route: str, status: int) -> None:
        self._responses.labels(route, status).inc()

    def count_replies(self, model: str, results: list[treadle.Generation], arrived: float) -> None:
        """Counts a request's replies when they have all ended, so that a token costs nothing."""
        for out in results:
            self._count_reply(model, out, arrived)

    def count_pooled(self, model: str, tokens: int, seconds: float) -> None:
        """Counts a request that embedded or reranked."""
        self._prompt.labels(model).inc(tokens)
        self._total.labels(model).observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def _count_reply(self, model: str, out: treadle.Generation, arrived: float) -> None:
        self._replies.labels(model, out.finish_reason).inc()
        if not out.timestamps:
            return
        self._prompt.labels(model).inc(out.prompt_tokens)
        self._cached.labels(model).inc(out.cached_tokens)
        self._generated.labels(model).inc(len(out.token_ids))
        self._first.labels(model).observe(max(out.timestamps[0] - arrived, 0))
        self._total.labels(model).observe(max(out.timestamps[-1] - arrived, 0))
        between = self._between.labels(model)
        for earlier, later in itertools.pairwise(out.timestamps):
            between.observe(max(later - earlier, 0))


class _EngineCollector(Collector):
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        served = list(self._models)
        stats = {each.name: each.current.model.stats() for each in served}
        for kind, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTS)):
            for name, field, factor, meaning in rows:
                family = kind(f"treadle_{name}", meaning, labels=["model"])
                for model, values in stats.items():
                    if (value := getattr(values, field)) is not None:
                        family.add_metric([model], value * factor)
                yield family

        version = GaugeMetricFamily("treadle_model_version", "Counts from 1.", labels=["model"])
        loaded = GaugeMetricFamily("treadle_versions_loaded", "In memory.", labels=["model"])
        failed = CounterMetricFamily("treadle_failed_reloads", "Refused files.", labels=["model"])
        for each in served:
            version.add_metric([each.name], each.current.number)
            loaded.add_metric([each.name], each.versions_loaded)
            failed.add_metric([each.name], each.failed_reloads)
        yield from (version, loaded, failed)

        if on_demand := self._models.on_demand:
            budget, free = self._models.budget, on_demand.budget - on_demand.reserved
            yield GaugeMetricFamily("treadle_memory_budget_bytes", "For all models.", budget)
            yield GaugeMetricFamily("treadle_memory_reserved_bytes", "Of that.", budget - free)
            yield CounterMetricFamily("treadle_loads", "Loads on demand.", on_demand.loads)
            yield CounterMetricFamily("treadle_failed_loads", "Refusals.", on_demand.failed_loads)
            yield CounterMetricFamily("treadle_unloads", "Models freed.", on_demand.unloads)
