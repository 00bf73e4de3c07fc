"""What operations work with."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Protocol

from dppserve_service.base.settings import Settings
from dppserve_service.cache.tiers import Cache
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.store import Store
from dppserve_service.disk.files import make_private
from dppserve_service.disk.folder import Folder
from dppserve_service.jobs.queue import JobQueue


class DatasetSource(Protocol):
    """Where a request's `dataset` comes from."""

    def open(self, reference: str) -> Dataset:
        """The dataset with this id or name."""

    def resolve(self, reference: str) -> str:
        """The id that an id or name stands for."""


@dataclass(frozen=True)
class Context:
    """All that an operation which only computes may use."""

    settings: Settings
    datasets: DatasetSource
    cache: Cache


@dataclass(frozen=True)
class ServerContext(Context):
    """For operations that write. `store` is also the source of datasets."""

    store: Store
    jobs: JobQueue


@contextmanager
def open_context(settings: Settings) -> Iterator[ServerContext]:
    """Open the data folder and the cache for the `with` block."""
    folder = Folder(settings)
    with closing(Store(folder, settings.keep_versions)) as store, closing(Cache(settings, store.exists)) as cache:
        store.on_deleted = cache.drop
        yield ServerContext(settings, store, cache, store, JobQueue(folder, settings))


@contextmanager
def context_of(dataset: Dataset, settings: Settings) -> Iterator[Context]:
    """A context with no store, in which every reference stands for `dataset`."""
    make_private(settings.data_dir / "staging")
    with closing(Cache(settings, lambda dataset_id: dataset_id == dataset.id)) as cache:
        yield Context(settings, _Only(dataset), cache)


@dataclass(frozen=True)
class _Only:
    dataset: Dataset

    def open(self, reference: str) -> Dataset:
        return self.dataset

    def resolve(self, reference: str) -> str:
        return self.dataset.id
