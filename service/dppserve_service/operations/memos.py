"""The cache, in the shape that the core asks for."""

from collections.abc import Callable
from typing import TypeVar

from dppserve.samplers.intermediate import Prepared
from dppserve.samplers.sequential import Sequence
from dppserve.spectra.spectrum import Spectrum
from dppserve.spectra.tall import Rotation
from dppserve_service.cache.tiers import Cache
from dppserve_service.datasets.dataset import Dataset

Value = TypeVar("Value")


class CacheMemo:
    """Keeps one dataset's results in the cache. `tier` is where the decomposition came from."""

    def __init__(self, cache: Cache, dataset: Dataset, *, memory_only: bool = False) -> None:
        self._cache, self._dataset, self._memory_only = cache, dataset, memory_only
        self._rotation_tier = self.tier = "computed"

    def __call__(self, key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value:
        value, tier = self._cache.fetch(self._dataset, key, cls, compute, memory_only=self._memory_only)
        if cls is Rotation:  # Too large a spectrum is not shared, but the eigenproblem inside it is.
            self._rotation_tier = tier
        elif cls in (Spectrum, Prepared, Sequence):
            self.tier = self._rotation_tier if tier == "computed" else tier
        return value


class NotInMemoryError(Exception):
    """`on_disk` says whether the value need only be read."""

    def __init__(self, *, on_disk: bool) -> None:
        self.on_disk = on_disk


class PeekingMemo:
    """Gives what is in memory and computes nothing, for estimating costs."""

    def __init__(self, cache: Cache, dataset: Dataset) -> None:
        self._cache, self._dataset = cache, dataset

    def __call__(self, key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value:
        value: Value | None = self._cache.peek(self._dataset, key)
        if value is None:
            raise NotInMemoryError(on_disk=self._cache.holds(self._dataset, key))
        return value
