"""Every Prometheus metric. With several workers each writes to a shared folder, and a scrape adds them up."""

import os

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, generate_latest, multiprocess

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"

LATENCY = Histogram(
    "dppserve_request_seconds",
    "Time from a request's headers to its answer.",
    ["method", "route", "status"],
    buckets=(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120),
)
REFUSALS = Counter("dppserve_refusals", "Problem documents sent.", ["code"])
QUEUE_DEPTH = Gauge("dppserve_queue_depth", "Requests waiting for a thread.", ["lane"], multiprocess_mode="livesum")
CACHE_FETCHES = Counter("dppserve_cache_fetches", "Results by the tier they came from.", ["tier"])
CACHE_FAULTS = Counter("dppserve_cache_faults", "Failed reads and writes, and damaged entries.", ["tier"])
CACHE_MEMORY = Gauge("dppserve_cache_memory_bytes", "Size of the memory tier.", multiprocess_mode="livesum")
MISSING_IDS = Counter("dppserve_missing_ids", "Ids in queries that their dataset lacks.")
JOBS = Counter("dppserve_jobs", "Jobs that this server ended.", ["status"])
CLUSTER_STAGES = Counter("dppserve_cluster_stages", "Passes over blocks meant for Dask, by where they ran.", ["ran_on"])


def exposition() -> bytes:
    """All metrics in Prometheus's text format."""
    if FOLDER_VARIABLE not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry)
