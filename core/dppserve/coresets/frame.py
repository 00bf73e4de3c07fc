"""What all objectives share: rows in units where squares neither overflow nor cancel, and small pilot samples."""

from dataclasses import dataclass

import numpy as np

from dppserve.coresets.problem import CoresetProblem
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import map_blocks
from dppserve.runtime.compiling import compiled

PILOT_SIZE = 4096
_LEAST_PILOT_SIZE = 1024
_CENTRE_ROWS = 256
_LEAST_REACH = 1e-300


@dataclass(frozen=True)
class Frame:
    """The map x -> (x - centre) / (2 reach), with one `centre` and `reach` per column. Values land in [-1, 1]."""

    centre: Floats
    reach: Floats

    @classmethod
    def of(cls, features: Floats, rows: Indices | None = None, *, centred: bool, by_column: bool) -> "Frame":
        """A frame about a median row, which outliers cannot move, or about 0. One pass over `rows` of `features`.

        Unless `by_column`, all columns share a scale, so that distances keep their proportions.
        """
        n_rows, width = len(features if rows is None else rows), features.shape[1]
        centre = np.zeros(width)
        if centred:
            some = slice(None, None, max(1, n_rows // _CENTRE_ROWS))
            spaced = np.sort(features[some if rows is None else rows[some]], axis=0)
            centre[:] = spaced[len(spaced) // 2]
        reach = np.full(width, _LEAST_REACH)
        for block_reach in map_blocks("scaling", _reach_of_block, n_rows, 8 * width, features, rows, centre):
            np.maximum(reach, block_reach, out=reach)
        return cls(centre, reach if by_column else np.full(width, reach.max()))

    def points(self, problem: CoresetProblem, items: Indices, spare: int = 0) -> Floats:
        """`rows` for some of a problem's items."""
        return self.rows(problem.features, problem.rows_of(items), spare)

    def rows(self, features: Floats, rows: Indices, spare: int = 0) -> Floats:
        """Those `rows` of `features` in this frame, as float64, followed by `spare` columns for the caller to fill."""
        out = np.empty((len(rows), features.shape[1] + spare))
        _gather(frozen(features), frozen(rows), self.centre / 2, 1 / self.reach, out)
        return out


@dataclass(frozen=True)
class Sensitivities:
    """`values` (n,): each item's largest share of the cost at any parameter, or a bound in proportion to it.

    They include the items' weights, and are above 0 wherever those are. `frame` holds the units of all later work.
    """

    values: Floats
    frame: Frame
    notes: tuple[str, ...] = ()


def pilot(masses: Floats, size: int, rng: np.random.Generator) -> tuple[Indices, Floats]:
    """At most `size` distinct rows drawn by `masses` (n,), and the share of the total mass that each stands for.

    All rows with mass are taken when there are no more than `size`.
    """
    if np.count_nonzero(masses) <= size:
        rows = np.flatnonzero(masses)
        return rows, masses[rows] / masses.sum()
    ends = np.cumsum(masses)
    points = (np.arange(size) + rng.random(size)) / size * ends[-1]
    rows, counts = np.unique(np.searchsorted(ends, points), return_counts=True)
    return rows, counts / size


def usual_pilot_size(problem: CoresetProblem) -> int:
    """A fifth of the items, within limits, so that work on a pilot stays a small part of the whole."""
    return min(max(problem.n_items // 5, _LEAST_PILOT_SIZE, 4 * problem.dimension * problem.is_regression), PILOT_SIZE)


def weighted_pilot(
    problem: CoresetProblem, masses: Floats, rng: np.random.Generator, size: int | None = None
) -> tuple[Indices, Floats]:
    """A rough coreset drawn by `masses` (n,): its rows, and weights that sum to 1."""
    rows, shares = pilot(masses, size or usual_pilot_size(problem), rng)
    weights = shares / masses[rows] * problem.weights_of(rows)
    return rows, weights / weights.sum()


def _reach_of_block(start: int, stop: int, features: Floats, rows: Indices | None, centre: Floats) -> Floats:
    reach = np.zeros(features.shape[1])
    _widen(frozen(features[start:stop] if rows is None else features[rows[start:stop]]), centre / 2, reach)
    return reach


@compiled
def _widen(block: Floats, half_centre: Floats, reach: Floats) -> None:
    for row in range(block.shape[0]):
        for column in range(block.shape[1]):
            reach[column] = max(reach[column], abs(block[row, column] * 0.5 - half_centre[column]))


@compiled
def _gather(features: Floats, rows: Indices, half_centre: Floats, scale: Floats, out: Floats) -> None:
    for place in range(len(rows)):
        row = rows[place]
        for column in range(features.shape[1]):
            out[place, column] = (features[row, column] * 0.5 - half_centre[column]) * scale[column]
