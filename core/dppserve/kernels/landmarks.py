"""A kernel's features in the span of a few landmark items."""

from dataclasses import dataclass

import numpy as np

from dppserve.kernels.entries import Form, block
from dppserve.linalg.cholesky import pivoted_triangle, solve_rows
from dppserve.runtime.arrays import Floats, Indices, frozen


@dataclass(frozen=True)
class Landmarks:
    """Rows Z (k,) of the data, and the Cholesky factor T (k, k) of their correlations."""

    rows: Indices
    triangle: Floats

    @classmethod
    def among(cls, pool: Form, tolerance: float, most: int | None = None) -> "Landmarks":
        """The greedy pivots of `pool`, until no item's novelty is above `tolerance`."""
        everything = np.arange(len(pool.rows))
        triangle, order = pivoted_triangle(block(pool, everything, everything), tolerance)
        rank = triangle[:, :most].shape[1]
        return cls(pool.rows[order[:rank]], np.ascontiguousarray(triangle[:rank, :rank]))

    def features(self, form: Form) -> Floats:
        """F = C[:, Z] T⁻ᵀ (n, k) for the items of `form`. An item's novelty beside the landmarks is 1 - ‖F_i‖²."""
        count = len(form.rows)
        both = form._replace(rows=frozen(np.concatenate([form.rows, self.rows])))
        return solve_rows(self.triangle, block(both, np.arange(count), np.arange(count, len(both.rows))))
