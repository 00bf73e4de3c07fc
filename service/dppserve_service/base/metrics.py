"""Every Prometheus metric. With several workers each writes to a shared folder, and a scrape adds them up."""

import os
from typing import Any

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

_BUCKETS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)


class _Metric:
    """Does nothing until `start_counting`, so that a command need not import prometheus_client."""

    def __init__(self, kind: str, name: str, meaning: str, *labels: str) -> None:
        self.kind, self.arguments = kind, (f"dppserve_{name}", meaning, labels)
        self.real: Any = None

    def __getattr__(self, method: str) -> Any:
        return (lambda *_: self) if self.real is None else getattr(self.real, method)


LATENCY = _Metric("Histogram", "request_seconds", "Time from headers to answer.", "method", "route", "status")
REFUSALS = _Metric("Counter", "refusals", "Problem documents sent.", "code")
QUEUE_DEPTH = _Metric("Gauge", "queue_depth", "Requests waiting for a thread.", "lane")
CACHE_FETCHES = _Metric("Counter", "cache_fetches", "Results by the tier they came from.", "tier")
CACHE_FAULTS = _Metric("Counter", "cache_faults", "Failed reads and writes, and damaged entries.", "tier")
CACHE_MEMORY = _Metric("Gauge", "cache_memory_bytes", "Size of the memory tier.")
MISSING_IDS = _Metric("Counter", "missing_ids", "Ids in queries that their dataset lacks.")
JOBS = _Metric("Counter", "jobs", "Jobs that this server ended.", "status")
CLUSTER_STAGES = _Metric("Counter", "cluster_stages", "Passes over blocks meant for Dask, by where they ran.", "ran_on")


def start_counting() -> None:
    import prometheus_client

    options: dict[str, Any] = {"Gauge": {"multiprocess_mode": "livesum"}, "Histogram": {"buckets": _BUCKETS}}
    for metric in [each for each in globals().values() if isinstance(each, _Metric) and each.real is None]:
        metric.real = getattr(prometheus_client, metric.kind)(*metric.arguments, **options.get(metric.kind, {}))


def exposition() -> bytes:
    """All metrics in Prometheus's text format."""
    from prometheus_client import REGISTRY, CollectorRegistry, generate_latest, multiprocess

    if FOLDER_VARIABLE not in os.environ:
        return generate_latest(REGISTRY)
    multiprocess.MultiProcessCollector(registry := CollectorRegistry())
    return generate_latest(registry)
