"""The cache, in the shape that the core asks for."""

from collections.abc import Callable
from typing import TypeVar

from dppserve.runtime import Cost, announce
from dppserve.samplers import Preparation
from dppserve.spectra import Rotation, Spectrum
from dppserve_service.cache.tiers import Cache
from dppserve_service.datasets.dataset import Dataset

Value = TypeVar("Value")

# A first request writes a few small results to the disk, which can take longer than computing them.
_WRITING = Cost(0.006)


class CacheMemo:
    """Keeps one dataset's results in the cache. `tier` is where the decomposition or sampler came from."""

    def __init__(self, cache: Cache, dataset: Dataset, *, memory_only: bool = False) -> None:
        self._cache, self._dataset, self._memory_only = cache, dataset, memory_only
        self._rotation_tier = self.tier = "computed"
        self._first_tiers: dict[str, str] = {}

    def __call__(self, key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value:
        def compute_to_keep() -> Value:
            if self._dataset.stored and not self._memory_only:
                announce("Keeping the result", _WRITING)
            return compute()

        value, tier = self._cache.fetch(self._dataset, key, cls, compute_to_keep, memory_only=self._memory_only)
        tier = self._first_tiers.setdefault(key, tier)  # Work that moves lane finds its own results in memory.
        if cls is Rotation:  # Too large a spectrum is not shared, but the eigenproblem inside it is.
            self._rotation_tier = tier
        elif issubclass(cls, Spectrum | Preparation):
            self.tier = self._rotation_tier if tier == "computed" else tier
        return value

    def holds(self, key: str, /) -> bool:
        if self._memory_only:
            return self._cache.peek(self._dataset, key) is not None
        return self._cache.holds(self._dataset, key)
