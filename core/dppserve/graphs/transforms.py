"""Functions of a Laplacian whose largest eigenvalues ("gains") belong to its lowest ones, and how far each resolves."""

from typing import Protocol

import numpy as np

from dppserve.graphs.factor import Factor
from dppserve.graphs.laplacian import Laplacian, LowPass
from dppserve.graphs.ordering import Elimination
from dppserve.runtime.arrays import Floats
from dppserve.runtime.cost import SCALAR_SECONDS, SPARSE_SECONDS, Budget

# Eigenvalues closer than this share of their size are tied.
TIE = 1e-9
# Rounding may move the eigenvalue at the cut by this share of its size, or of the gap above it.
_ACCURACY = 5e-12
_EPSILON = float(np.finfo(np.float64).eps)


class UnresolvedError(Exception):
    """Rounding hides the order of the eigenvalues at the cut, which lies near `estimate`."""

    def __init__(self, estimate: float) -> None:
        self.estimate = estimate


class Transform(Protocol):
    """`seconds` is the cost for one signal."""

    seconds: float

    def __call__(self, signals: Floats) -> Floats:
        """The function of the Laplacian, applied to `signals` (n, k)."""

    def eigenvalues(self, gains: Floats, count: int) -> Floats:
        """The Laplacian's eigenvalues for descending `gains`; `UnresolvedError` if a cut after `count` is unsafe."""


def require_resolved(values: Floats, count: int, noise: float) -> None:
    """Raise unless an error of `noise` in the ascending `values` is harmless to a cut after `count` of them."""
    cut = float(values[count - 1])
    gap = float(values[count]) - cut if count < len(values) else np.inf
    if noise > _ACCURACY * max(cut, gap):
        raise UnresolvedError(max(cut, noise))


def count_within_cut(values: Floats, count: int) -> int:
    """How many of the ascending `values` are among the first `count` or tied with the last of those."""
    return max(count, int(np.searchsorted(values, values[count - 1] * (1 + TIE), side="right")))


class Inverse:
    """shift / (λ + shift), by sparse factors. It resolves eigenvalues near the shift, however small they are."""

    def __init__(self, laplacian: Laplacian, elimination: Elimination, shift: float, budget: Budget) -> None:
        fill = len(elimination.rows)
        budget.spend("Factorising this graph's Laplacian", elimination.work * SCALAR_SECONDS, 12 * fill)
        self.seconds = 2 * (fill + 8 * laplacian.n_nodes) * SPARSE_SECONDS
        self._factor, self._shift = Factor(laplacian, elimination, shift), shift

    def __call__(self, signals: Floats) -> Floats:
        return self._factor.smooth(signals)

    def eigenvalues(self, gains: Floats, count: int) -> Floats:
        # The null space has gain 1; removing it leaves the rounding of its rounding behind.
        noise = _EPSILON * max(float(gains[0]), 100 * _EPSILON)
        gains = np.maximum(gains, noise)
        values = self._shift * (1 / gains - 1)
        cut, above = float(gains[count - 1]), float(gains[count]) if count < len(gains) else 0.0
        if noise > _ACCURACY * max(cut * (1 - cut), cut - above):
            raise UnresolvedError(max(float(values[count - 1]), self._shift * _EPSILON))
        return values


class Polynomial:
    """A low-pass polynomial, for graphs whose factors would be dense. Its error is 1e-16 of the top eigenvalue."""

    def __init__(self, laplacian: Laplacian, size: int) -> None:
        edge = 1.1 * laplacian.bound(size + 1)
        self._filter = LowPass(laplacian, edge, gain=300.0, max_degree=200, dtype=np.float64)
        self._noise = _EPSILON * laplacian.ceiling
        self.seconds = self._filter.degree * laplacian.matrix.nnz * SPARSE_SECONDS

    def __call__(self, signals: Floats) -> Floats:
        return self._filter(signals)

    def eigenvalues(self, gains: Floats, count: int) -> Floats:
        # Gains below 1 are those of early estimates; any falling continuation keeps them in order.
        heights = np.cosh(np.arccosh(np.maximum(gains, 1)) / self._filter.degree) + np.minimum(gains - 1, 0)
        values = self._filter.centre - self._filter.radius * heights
        require_resolved(values, count, self._noise)
        return values
