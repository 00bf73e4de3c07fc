"""What operations work with."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from dppserve_service.base.settings import Settings
from dppserve_service.cache.tiers import Cache
from dppserve_service.datasets.store import Store
from dppserve_service.jobs.folder import JobFolder


@dataclass(frozen=True)
class Context:
    settings: Settings
    store: Store
    cache: Cache
    jobs: JobFolder


@contextmanager
def open_context(settings: Settings) -> Iterator[Context]:
    """Open the data folder and the cache for the `with` block."""
    jobs = JobFolder(settings)
    with closing(Store(settings, jobs.datasets)) as store, closing(Cache(settings, store.exists)) as cache:
        yield Context(settings, store, cache, jobs)
