"""The candidates of one query: the items that pass its filter, and of those the nearest to its vector."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels import entries
from dppserve.kernels.labels import Filter
from dppserve.kernels.scores import ScoreType
from dppserve.runtime.arrays import Floats, Indices, as_vector, frozen, require_finite
from dppserve.runtime.blocks import BLOCK_BYTES, map_blocks
from dppserve.runtime.compiling import inlined, lean_vectorised
from dppserve.runtime.cost import Cost, announce

DEFAULT_FETCH = 200

# A block takes under a millisecond, so a thread is given several at once.
BLOCKS_AT_ONCE = 8


class TableRow(NamedTuple):
    """A query that is the `features` (d,) of a table's row. Its direction from the columns' means says little."""

    features: Floats


def scoring_cost(n_items: int, dimension: int, *, is_row: bool = False) -> Cost:
    """What `query_scores` and `best` cost."""
    return Cost(n_items * (1e-8 + (2e-9 if is_row else 2e-10) * dimension), 24 * n_items + is_row * 2 * BLOCK_BYTES)


def query_scores(features: Floats, query: ArrayLike | TableRow, rows: Indices | None = None) -> Floats:
    """How like the `query` each of the `rows` (default: all) of `features` (n, d) is.

    For a vector (d,) that is the cosine, or 0 with a zero vector; for a `TableRow`, 1 / (1 + their distance).
    One pass over the rows, summed in float64, which also refuses any that is not finite.
    """
    is_row, dimension = isinstance(query, TableRow), features.shape[1]
    vector = _fitting(query.features, dimension) if isinstance(query, TableRow) else query_direction(query, dimension)
    count = len(features) if rows is None else len(rows)
    announce("Scoring the items", scoring_cost(count, dimension, is_row=is_row), "Send candidates, or a filter.")
    if is_row:
        blocks = map_blocks("query", _nearness_block, count, 8 * dimension, features, rows, vector)
    else:
        row_bytes = min(features.itemsize * dimension // BLOCKS_AT_ONCE, BLOCK_BYTES)
        blocks = map_blocks("query", _cosine_block, count, row_bytes, features, rows, frozen(vector))
    return np.concatenate([np.zeros(0), *blocks])


def query_direction(query: ArrayLike, dimension: int) -> Floats:
    """`query` at length 1."""
    if not (vector := _fitting(query, dimension)).any():
        raise InvalidInputError("query is all zeros, so it has no cosine with any item.")
    return _direction(vector)


def best(scores: Floats, count: int) -> Indices:
    """The positions of the `count` highest `scores`, best first and ties in order, in O(n)."""
    floor = np.partition(scores, -count)[-count] if len(scores) > count else -np.inf
    likely = np.flatnonzero(scores >= floor)
    return likely[np.argsort(-scores[likely], kind="stable")[:count]]


def shortlist(
    features: Floats | None,
    n_items: int,
    scores: ArrayLike | None,
    score_type: ScoreType,
    filter: Sequence[Filter],
    query: ArrayLike | TableRow | None,
    fetch: int,
) -> tuple[Indices, Floats | None]:
    """The positions of the candidates, and their scores. `features` is None for items that have no vectors."""
    passes = np.full(n_items, True)
    for one in filter:
        passes &= one.matches(n_items)
    if query is None:
        return np.flatnonzero(passes), None if scores is None else as_vector(scores, "scores", n_items)[passes]
    require_query_alone(scores is not None, score_type, has_vectors=features is not None)
    if not isinstance(fetch, int | np.integer) or fetch < 1:
        raise InvalidInputError(f"fetch must be a whole number, 1 or more; got {fetch!r}.")
    assert features is not None
    found = query_scores(features, query)
    kept = np.flatnonzero(passes)[best(found[passes], fetch)] if filter else best(found, fetch)
    return kept, found[kept]


def require_query_alone(has_scores: bool, score_type: ScoreType, *, has_vectors: bool) -> None:
    """Refuse what cannot go with a `query`."""
    if has_scores or score_type != "similarity":
        raise InvalidInputError("query gives the scores; leave scores and score_type out.")
    if not has_vectors:
        raise InvalidInputError("query needs the items' features; with a matrix, send scores.")


def _fitting(query: ArrayLike, dimension: int) -> Floats:
    if len(vector := as_vector(query, "query")) != dimension:
        raise InvalidInputError(f"query has {len(vector)} numbers, but each item has {dimension}; embed both alike.")
    return vector


def _direction(vector: Floats) -> Floats:
    """At length 1, from any scale; a zero vector stays as it is."""
    scaled = vector / (np.abs(vector).max() or 1.0)
    return np.asarray(scaled / (np.linalg.norm(scaled) or 1.0))


def _nearness_block(start: int, stop: int, features: Floats, rows: Indices | None, point: Floats) -> Floats:
    own = features[start:stop] if rows is None else features[rows[start:stop]]
    require_finite(own, "features", start)
    with np.errstate(over="ignore"):
        gaps = own - point
        return np.asarray(1 / (1 + np.sqrt(np.einsum("ij,ij->i", gaps, gaps))))


def _cosine_block(start: int, stop: int, features: Floats, rows: Indices | None, direction: Floats) -> Floats:
    own, result = np.arange(start, stop) if rows is None else rows[start:stop], np.empty(stop - start)
    _fill_cosines(features, frozen(own), direction, result)
    for place in np.isnan(result).nonzero()[0].tolist():
        require_finite(features[own[place]][None], "features", int(own[place]))
        result[place] = _direction(features[own[place]].astype(np.float64)) @ direction
    return result


@lean_vectorised
def _fill_cosines(features: Floats, rows: Indices, direction: Floats, result: Floats) -> None:
    """It reads the four quarters of `rows` side by side: memory serves four streams nearly twice as fast as one."""
    quarter, last = (len(rows) + 3) // 4, len(rows) - 1
    for first in range(quarter):
        places = first, min(first + quarter, last), min(first + 2 * quarter, last), min(first + 3 * quarter, last)
        p, q = features[rows[places[0]]], features[rows[places[1]]]
        r, s = features[rows[places[2]]], features[rows[places[3]]]
        along_p = along_q = along_r = along_s = square_p = square_q = square_r = square_s = 0.0
        for k in range(len(direction)):
            along_p, square_p = along_p + p[k] * direction[k], square_p + np.float64(p[k]) * p[k]
            along_q, square_q = along_q + q[k] * direction[k], square_q + np.float64(q[k]) * q[k]
            along_r, square_r = along_r + r[k] * direction[k], square_r + np.float64(r[k]) * r[k]
            along_s, square_s = along_s + s[k] * direction[k], square_s + np.float64(s[k]) * s[k]
        result[places[0]], result[places[1]] = _cosine(p, along_p, square_p), _cosine(q, along_q, square_q)
        result[places[2]], result[places[3]] = _cosine(r, along_r, square_r), _cosine(s, along_s, square_s)


@inlined
def _cosine(row: Floats, along: float, square: float) -> float:
    """0 for a row of zeros, and NaN for any other whose squared length is out of a float's range."""
    if entries.TINY < square < entries.HUGE:
        return min(max(along / math.sqrt(square), -1.0), 1.0)
    for k in range(len(row)):
        if row[k] != 0:
            return np.nan
    return 0.0
