"""A set of items with its Cholesky factor, and the coordinates and novelty of other items against it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from dppserve.errors import ImpossibleConditionError
from dppserve.kernels import Similarity
from dppserve.kernels.conditions import rounding_notes
from dppserve.kernels.entries import Form
from dppserve.kernels.novelty.pool import Pool
from dppserve.kernels.novelty.stepwise import StepwiseFactor
from dppserve.linalg.cholesky import NUMERICAL_ZERO
from dppserve.runtime.arrays import Floats, Indices
from dppserve.runtime.blocks import map_blocks
from dppserve.runtime.compiling import jitable
from dppserve.runtime.cost import DENSE_SECONDS, Budget

# Rounding cannot give a dependent item this much novelty, so there is no need to look closer.
SURELY_NOVEL = 1e-4

_UNKNOWN = np.iinfo(np.int64).max
WAYS_OUT = "Ask for fewer items, or use a gaussian kernel with a smaller bandwidth."


def novelty_seconds(members: float, dimension: int) -> float:
    """The time of one item's novelty against a set."""
    return 1e-7 + members * (2e-8 + 3e-10 * dimension) + 2e-10 * members * members


def projection_seconds(n_rows: float, members: float, dimension: int) -> float:
    """The time of the coordinates of many items in the span of a set, by blocks."""
    return n_rows * (2e-9 * dimension + members * (3e-8 + DENSE_SECONDS * (dimension + members / 2)))


@jitable
def rounding(squared_coefficients: Any) -> Any:
    """The novelty that rounding can give to an item that is Σ_a v_a (pivot a), from its ‖v‖²."""
    return NUMERICAL_ZERO * (10.0 + squared_coefficients)


@dataclass(frozen=True)
class Pivots:
    """`positions` (k,), the included items first, with C[positions, positions] = upperᵀ upper.

    Item i is known to lie in the span of the first `depths[i]` pivots. Its later coordinates are set to zero, since its
    weight may be large enough to make their rounding errors outweigh every other item.
    """

    positions: Indices
    upper: Floats
    depths: Indices

    def first(self, count: int) -> "Pivots":
        """The first `count` of them."""
        return Pivots(self.positions[:count], self.upper[:count, :count].copy(), self.depths)

    def notes(self) -> tuple[str, ...]:
        """What rounding does to samples like this set. Refuses them if it decides their law."""
        least_novelty = self.upper.diagonal().min(initial=1.0) ** 2
        inverse_trace = np.square(self.coefficients(np.eye(len(self.positions)))).sum()
        return rounding_notes(NUMERICAL_ZERO * max(1 / least_novelty, inverse_trace / 10), WAYS_OUT)

    def project(self, similarity: Similarity, rows: Indices) -> tuple[Floats, Floats]:
        """The coordinates (t, k) of `rows` in the pivots' span, and their novelty (t,), in O(t k (d + k))."""
        count = len(self.positions)
        if not count:
            return np.zeros((len(rows), 0)), np.ones(len(rows))
        block = similarity.correlations(rows, self.positions)
        coordinates = scipy.linalg.solve_triangular(
            self.upper, block.T, trans="T", overwrite_b=True, check_finite=False
        ).T
        novelty = 1.0 - np.einsum("ij,ij->i", coordinates, coordinates)
        spanned = np.flatnonzero(self.depths[rows] <= count)
        coordinates[spanned] *= np.arange(count) < self.depths[rows[spanned], None]
        novelty[spanned] = 0.0
        doubtful = np.flatnonzero((novelty < SURELY_NOVEL) & (novelty != 0.0))
        noise = rounding(np.square(self.coefficients(coordinates[doubtful])).sum(axis=1))
        novelty[doubtful[novelty[doubtful] <= noise]] = 0.0
        return coordinates, novelty

    def novelties(self, pool: Pool, rows: Indices, budget: Budget) -> Floats:
        """The novelty alone, of any number of `rows`."""
        rank, arguments = len(self.positions), (pool.similarity.form, self, rows)
        budget.spend("Finding well-spread items", projection_seconds(len(rows), rank, pool.dimension))
        blocks = map_blocks("pivots", _novelty_block, len(rows), 8 * (rank + pool.dimension), *arguments)
        return np.concatenate([np.zeros(0), *blocks])

    def log_weights_left(self, pool: Pool, budget: Budget) -> Floats:
        """log(w_i novelty_i) of every item: the diagonal of L given the pivots."""
        if not len(self.positions):
            return pool.log_weights
        everything = np.arange(len(pool.log_weights))
        return pool.log_weights + log_or_minus_infinity(self.novelties(pool, everything, budget))

    def coefficients(self, coordinates: Floats) -> Floats:
        """The same projections (t, k), as combinations of the pivots."""
        return (
            scipy.linalg.solve_triangular(self.upper, coordinates.T, check_finite=False).T
            if coordinates.size
            else coordinates
        )


def included_pivots(pool: Pool, budget: Budget) -> Pivots:
    """The included items alone. Refuses them if they cannot be sampled together."""
    count = len(pool.included)
    budget.spend(f"Including {count:,} items", 6 * projection_seconds(count, count, pool.dimension), 16.0 * count**2)
    factor = StepwiseFactor(pool.similarity.take(pool.included))
    for a, item in enumerate(pool.included):
        if not is_novel(factor.columns[:, :a], factor.columns[:, a], factor.novelty[a]):
            raise ImpossibleConditionError(
                f"The included items are never sampled together: item {item} repeats, or is a combination of, others."
            )
        factor.append(a)
    return Pivots(pool.included, np.triu(factor.columns), np.broadcast_to(_UNKNOWN, pool.log_weights.shape))


def log_or_minus_infinity(values: Floats) -> Floats:
    """log `values`, which are 0 or more, without a warning at 0."""
    with np.errstate(divide="ignore"):
        return np.log(values)


def is_novel(upper: Floats, coordinates: Floats, novelty: float) -> bool:
    """Whether an item with these `coordinates` on the pivots has more `novelty` than rounding could give it."""
    if novelty >= SURELY_NOVEL:
        return True
    return novelty > rounding(
        float(np.square(scipy.linalg.solve_triangular(upper, coordinates, check_finite=False)).sum())
    )


def _novelty_block(start: int, stop: int, form: Form, pivots: Pivots, rows: Indices) -> Floats:
    return pivots.project(Similarity(form), rows[start:stop])[1]
