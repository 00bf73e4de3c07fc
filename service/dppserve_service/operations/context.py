"""What operations work with."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from dppserve_service.base.settings import Settings
from dppserve_service.cache.tiers import Cache
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.disk.files import make_private
from dppserve_service.disk.folder import Folder
from dppserve_service.operations.plan import Plan

if TYPE_CHECKING:  # A command needs neither.
    from dppserve_service.datasets.store import Store
    from dppserve_service.jobs.queue import JobQueue


class DatasetSource(Protocol):
    def open(self, reference: str) -> Dataset:
        """The dataset that a request's `dataset` stands for."""


@dataclass(slots=True)
class Context:
    """All that an operation which only computes may use."""

    settings: Settings
    datasets: DatasetSource
    cache: Cache


@dataclass(slots=True)
class ServerContext(Context):
    """For operations that write. `store` is also the source of datasets."""

    store: "Store"
    jobs: "JobQueue"


@contextmanager
def open_context(settings: Settings) -> Iterator[ServerContext]:
    """Open the data folder and the cache for the `with` block."""
    from dppserve_service.datasets.store import Store
    from dppserve_service.jobs.queue import JobQueue

    with (
        closing(open_folder(settings)) as folder,
        closing(Store(folder, settings.keep_versions, settings.ready_names)) as store,
        closing(Cache(settings, store.exists)) as cache,
    ):
        store.on_deleted = cache.drop
        yield ServerContext(settings, store, cache, store, JobQueue(folder, settings))


def open_folder(settings: Settings) -> Folder:
    """The data folder or, with `store_url`, its mirror of the bucket."""
    if settings.store_url is None:
        return Folder(settings)
    from dppserve_service.disk.mirror import Mirror  # It needs obstore, which is optional.

    return Mirror(settings)


def require_usable(settings: Settings) -> None:
    """Refuse, before any worker starts, a data folder or a URL that could never work. It waits for no network."""
    Folder(settings, settings.data_dir / "bucket" if settings.store_url else None)
    if settings.store_url:
        from dppserve_service.disk.bucket import Bucket

        Bucket(settings.store_url)
    if settings.redis_url:
        from dppserve_service.cache.redis import connect

        connect(settings.redis_url)


@contextmanager
def context_of(dataset: Dataset, settings: Settings) -> Iterator[Context]:
    """A context with no store, in which every reference stands for `dataset`."""
    make_private(settings.data_dir / "staging")
    with closing(Cache(settings, lambda dataset_id: dataset_id == dataset.id)) as cache:
        yield Context(settings, _OneVersion(lambda _: dataset), cache)


def plan_on_one_version(plan: Callable[..., Plan], context: Context, request: Any, **parameters: str) -> Plan:
    """`plan`, which sees one version of a name however often it opens it, and whose answer says which."""
    source = _OneVersion(context.datasets.open)
    planned = plan(Context(context.settings, source, context.cache), request, **parameters)
    return Plan(planned.cost, lambda: planned.run() | {"dataset": source.dataset and source.dataset.id}, planned.advice)


class _OneVersion:
    """A request has one source of data, so every reference stands for the dataset that was opened first."""

    dataset: Dataset | None = None

    def __init__(self, open: Callable[[str], Dataset]) -> None:
        self._open = open

    def open(self, reference: str) -> Dataset:
        if self.dataset is None:
            self.dataset = self._open(reference)
        return self.dataset
