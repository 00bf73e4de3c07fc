"""The rounded copy of a large part's vectors, which the first search makes and later ones read instead."""

import logging
import shutil
import threading
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import BeyondLimitsError
from dppserve.kernels import cosine_ceilings, query_scores, rounded_blocks
from dppserve.runtime import Floats
from dppserve_service.disk.scratch import spilled

# Fewer numbers stay in the processor's cache, and narrower rows would shrink too little.
_LEAST_NUMBERS, _LEAST_DIMENSION = 1 << 21, 32

logger = logging.getLogger("dppserve")


class RoundedCopy:
    """It lies in a working file in the folder `spill`, for as long as the part is open."""

    def __init__(self, features: Floats, spill: Path) -> None:
        self._features, self._spill, self._making = features, spill, threading.Lock()
        self._rows: NDArray[np.int8] | None = None

    @staticmethod
    def pays_for(n_items: int, dimension: int) -> bool:
        return dimension >= _LEAST_DIMENSION and n_items * dimension >= _LEAST_NUMBERS

    def ceilings(self, query: ArrayLike) -> Floats:
        """Bounds on the cosines with `query`. While there is no copy, nobody waits for one: they are the cosines."""
        if self._rows is None and self._making.acquire(blocking=False):
            try:
                if self._rows is None and shutil.disk_usage(self._spill).free > self._features.nbytes:
                    self._rows = spilled(rounded_blocks(self._features), self._spill)
            except (OSError, BeyondLimitsError) as error:
                logger.warning("A search read whole vectors, as no rounded copy could be made: %s", error)
            finally:
                self._making.release()
        if self._rows is None:
            return query_scores(self._features, query)
        return cosine_ceilings(self._rows, self._features.shape[1], query)
