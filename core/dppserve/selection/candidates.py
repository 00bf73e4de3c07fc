"""The items of one call: those chosen before, then the candidates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dppserve.kernels import AUTO, Filter, Kernel, Similarity
from dppserve.kernels.frames import read_frame
from dppserve.runtime.arrays import Indices, as_indices


@dataclass(frozen=True)
class Candidates:
    """Item i of `similarity` is row `rows[i]` of the data. The first `n_have` were chosen before.

    `places[i]` is its place among the `n_sent` candidates, or -1. `default_bandwidth` says that the kernel has a
    bandwidth, and that the caller left it open. `reading` says how a data frame's columns were read.
    """

    similarity: Similarity
    rows: Indices
    n_have: int
    places: Indices
    n_sent: int
    default_bandwidth: bool
    reading: Sequence[Mapping[str, Any]]

    @classmethod
    def of(
        cls,
        features: ArrayLike | Similarity,
        kernel: Kernel | None,
        have: ArrayLike,
        candidates: ArrayLike | None,
        filter: Sequence[Filter],
    ) -> "Candidates":
        """A `Similarity` keeps its own bandwidth, unless `kernel` is the one that it was made from and names none."""
        features, kernel, _, notes, reading = read_frame(features, kernel)
        if not isinstance(features, Similarity):
            features, kernel = Similarity.of_features(features, kernel), kernel or AUTO
        n_items, used = features.n_items, features.kernel
        is_had = np.zeros(n_items, np.bool_)
        is_had[as_indices(have, "have", n_items)] = True
        sent = np.arange(n_items) if candidates is None else as_indices(candidates, "candidates", n_items)
        places, turns = np.full(n_items, -1), np.arange(len(sent))
        places[sent[::-1]] = turns[::-1]  # Of a repeated candidate the first counts.
        for one in filter:
            places[~one.matches(n_items)] = -1
        [had], new = is_had.nonzero(), sent[(places[sent] == turns) & ~is_had[sent]]
        rows = np.concatenate([had, new])
        is_open = kernel and used and used.bandwidth and not kernel.bandwidth and not used.approximation
        similarity = replace(features.take(rows), notes=(*notes, *features.notes))
        return cls(similarity, rows, len(had), places[rows], len(sent), bool(is_open), reading)
