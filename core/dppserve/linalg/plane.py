"""Places in the plane for items, to draw them by."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, as_matrix
from dppserve.runtime.cost import DENSE_SECONDS, EIGH_SECONDS, Cost

# An axis with less than this share of the first one's variance is rounding error.
_FLAT = 1e-12


@dataclass(frozen=True)
class Plane:
    """The map x -> ((x / 2 - half_centre) / reach) @ axes, onto the first two principal axes of some rows.

    It keeps proportions, not units. `variance_kept` is the share of those rows' variance that lies in the plane.

    >>> round(Plane.of_rows([[0, 0, 0], [3, 0, 3], [0, 2, 0], [3, 2, 3]]).variance_kept, 9)
    1.0
    """

    half_centre: Floats
    reach: float
    axes: Floats
    variance_kept: float

    @classmethod
    def of_rows(cls, rows: ArrayLike) -> "Plane":
        """The plane nearest to `rows` (n, d) in least squares. Exact, in O(n d min(n, d))."""
        halves = np.asarray(as_matrix(rows, "rows"), np.float64) / 2
        if not halves.size:
            raise InvalidInputError("There is nothing to lay out; send at least one item.")
        half_centre = halves[0] + ((halves - halves[0]) / len(halves)).sum(axis=0)
        reach = float(np.abs(halves - half_centre).max()) or 1.0
        centred = (halves - half_centre) / reach
        is_wide = centred.shape[1] > len(centred)
        variances, vectors = np.linalg.eigh(centred @ centred.T if is_wide else centred.T @ centred)
        axes, kept = np.zeros((centred.shape[1], 2)), 0.0
        for column, (variance, vector) in enumerate(zip(variances[:-3:-1], vectors.T[:-3:-1], strict=True)):
            if variance > _FLAT * variances[-1]:
                axis = centred.T @ vector / np.sqrt(variance) if is_wide else vector
                axes[:, column] = axis * np.sign(axis[np.abs(axis).argmax()])
                kept += float(variance)
        return cls(half_centre, reach, axes, min(1.0, kept / float(variances.sum())) if kept else 1.0)

    @staticmethod
    def cost(n_rows: int, width: int) -> Cost:
        """Of `of_rows`."""
        side = float(min(n_rows, width))
        return Cost(DENSE_SECONDS * n_rows * width * side + EIGH_SECONDS * side**3, 32 * side**2)

    @staticmethod
    def place_cost(n_rows: int, width: int) -> Cost:
        """Of gathering rows, and of `place`."""
        return Cost(5e-4 + 1e-8 * n_rows * width, 32 * n_rows * width)

    def place(self, rows: Floats) -> Floats:
        """The (n, 2) places of `rows` (n, d), which need not be those that the plane was fitted to."""
        with np.errstate(over="ignore", invalid="ignore"):
            places = ((np.asarray(rows, np.float64) / 2 - self.half_centre) / self.reach) @ self.axes
        if not np.isfinite(places).all():
            raise InvalidInputError("An item lies too far from the others to be drawn with them; leave it out.")
        return places
