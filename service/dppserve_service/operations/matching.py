"""Which of a dataset's items a request's `filter` and `boosts` name, and how near they are to its `query`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.kernels import ROUNDED_GAIN, TableRow, best, ceilings_cost, query_scores, scoring_cost
from dppserve.runtime import Cost, Floats, Indices, announce
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.ids import LabelIndex
from dppserve_service.datasets.texts import Texts
from dppserve_service.schemas.query import FilterSpec

# For more than one row in so many, a pass over all of them is quicker than picking those out.
_PICKED_ONE_IN = 8
# Below this many items, a pass over a stored index of labels is quicker than indexing even a few rows anew.
_SMALL = 100_000


@dataclass
class Matcher:
    """Matches values among some `rows` (None: all) of a dataset.

    `own_labels` holds attributes that came with the request, whose `places` belong to the `rows` (None: in order).
    """

    dataset: Dataset
    rows: Indices | None
    own_labels: Mapping[str, list[str]]
    places: Indices | None = None
    _indexes: dict[str, LabelIndex] = field(default_factory=dict)

    def having(self, name: str, values: Sequence[str]) -> NDArray[np.bool_]:
        """Whether each row has any of `values` of this attribute or tag."""
        dataset, rows = self.dataset, self.rows
        announce("Matching labels", Cost(3e-9 * (dataset.n_items if rows is None else len(rows))))
        if name in self.own_labels:
            if name not in self._indexes:
                self._indexes[name] = LabelIndex.of(Texts.of(self.own_labels[name], name))
            return self._indexes[name].having(values)[slice(None) if self.places is None else self.places]
        key = dataset.label_key(name)
        if rows is None or (dataset.stored and (dataset.n_items < _SMALL or _are_many(dataset, rows))):
            found = dataset.for_each_item(lambda part: part.label_index(key).having(values))
            return found if rows is None else found[rows] & (rows >= 0)
        if name not in self._indexes:
            self._indexes[name] = LabelIndex.of(dataset.texts(key, rows))
        return self._indexes[name].having(values)

    def passing(self, filter: Sequence[FilterSpec]) -> Indices:
        """The positions among the rows of those that pass every part of the `filter`."""
        passes = np.full(self.dataset.n_items if self.rows is None else len(self.rows), True)
        for part in filter:
            if part.any_of is not None:
                passes &= self.having(part.attribute, part.any_of)
            if part.none_of is not None:
                passes &= ~self.having(part.attribute, part.none_of)
        return np.flatnonzero(passes)


def scores_for(query: ArrayLike | TableRow, dataset: Dataset, rows: Indices | None) -> Floats:
    """How like the `query` each of the `rows` (None: all) is. None of them may be -1."""
    if rows is None or (len(dataset.parts) > 1 and _are_many(dataset, rows)):
        found = dataset.for_each_item(lambda part: query_scores(part.values, query))
        return found if rows is None else found[rows]
    values, places = dataset.gather(rows)
    return query_scores(values, query, places)


def query_cost(dataset: Dataset, candidates: list[str] | None) -> Cost:
    """What a `query` is sure to cost, among these `candidates` (None: all the items)."""
    if candidates is not None:
        return scoring_cost(len(candidates), dataset.dimension)
    cost_of = ceilings_cost if _is_rounded(dataset) else scoring_cost
    return cost_of(dataset.n_items, dataset.dimension)


def possibly_best(query: ArrayLike | TableRow, dataset: Dataset, rows: Indices | None, count: int) -> Indices | None:
    """Positions among the `rows` (None: all) that hold the `count` most like `query`, or None to score them all."""
    n_rows = dataset.n_items if rows is None else len(rows)
    if isinstance(query, TableRow) or not _is_rounded(dataset):
        return None
    if ROUNDED_GAIN * n_rows < dataset.n_items or _PICKED_ONE_IN * count > n_rows:
        return None
    ceilings = dataset.for_each_item(
        lambda part: part.rounded.ceilings(query) if part.rounded else query_scores(part.values, query)
    )[slice(None) if rows is None else rows]
    # An item whose ceiling is below the cosines of `count` others cannot be among the best.
    promising = best(ceilings, count)
    return np.flatnonzero(ceilings >= scores_for(query, dataset, promising if rows is None else rows[promising]).min())


def _is_rounded(dataset: Dataset) -> bool:
    return bool(dataset.parts and dataset.parts[0].rounded)


def _are_many(dataset: Dataset, rows: Indices) -> bool:
    return _PICKED_ONE_IN * len(rows) > dataset.n_items
