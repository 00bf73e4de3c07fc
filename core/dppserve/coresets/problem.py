"""What a coreset must stand in for: the items, their weights and the objective, checked once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels.labels import Filter
from dppserve.runtime.arrays import Floats, Indices, as_indices, as_vector, frozen
from dppserve.tables import as_features

Objective = Literal["kmeans", "kmedians", "linear_regression", "logistic_regression", "uniform"]
REGRESSIONS = ("linear_regression", "logistic_regression")

# Products and ratios of numbers in this range stay clear of underflow and overflow.
_SMALLEST, _LARGEST = 1e-50, 1e50


@dataclass(frozen=True)
class Shape:
    """All that the time and memory of a coreset depend on, known without reading the data."""

    n_items: int
    dimension: int
    clusters: int
    is_regression: bool

    @classmethod
    def of(cls, n_items: int, dimension: int, objective: Objective | None, clusters: int | None) -> "Shape":
        return cls(n_items, dimension, min(clusters or 1, n_items), objective in REGRESSIONS)

    @property
    def width(self) -> int:
        """The multiply-adds that one number of the data takes in a step of fitting."""
        return self.dimension if self.is_regression else self.clusters


@dataclass(frozen=True)
class CoresetProblem:
    """The cost Σ w_i f(x_i, θ), to be approximated at every θ. Make one with `of`.

    The items are those `rows` of `features`, ascending, or all of them. The other arrays have an entry for each item,
    and `include` holds positions among the items. `objective` is None when the caller gave `sensitivities` instead.
    """

    features: Floats
    rows: Indices | None
    objective: Objective | None
    clusters: int
    intercept: bool
    targets: Floats | None
    weights: Floats | None
    sensitivities: Floats | None
    strata: np.ndarray | None
    include: Indices
    n_weighted: int

    @classmethod
    def of(
        cls,
        features: ArrayLike,
        *,
        objective: Objective | None = None,
        clusters: int | None = None,
        targets: ArrayLike | None = None,
        intercept: bool | None = None,
        weights: ArrayLike | None = None,
        sensitivities: ArrayLike | None = None,
        strata: ArrayLike | None = None,
        candidates: ArrayLike | None = None,
        filter: Sequence[Filter] = (),
        include: ArrayLike = (),
        exclude: ArrayLike = (),
        check_features: bool = True,
    ) -> "CoresetProblem":
        """Check `features` (n, d) and the options.

        `objective` defaults to "kmeans" and `clusters` to 1. `intercept` adds a constant to a linear regression.
        A coreset stands for the rows in `candidates`, or all rows, that pass the `filter` and are not in `exclude`.
        It always holds those in `include`. `targets`, `weights`, `sensitivities` and the labels in `strata` are one a
        candidate, or one a row.
        An item of weight 0 is never drawn. `check_features=False` takes a finite float32 or float64 array unread.
        """
        matrix = as_features(features) if check_features else frozen(np.asarray(features))
        n_rows = len(require_some(matrix))
        included, excluded = np.unique(as_indices(include, "include", n_rows)), as_indices(exclude, "exclude", n_rows)
        for rule in filter:
            excluded = np.append(excluded, np.setdiff1d(np.flatnonzero(~rule.matches(n_rows)), included))
        rows, of_items = _narrow(n_rows, candidates, excluded)
        if sensitivities is None:
            objective = "kmeans" if objective is None else objective
        elif objective is not None:
            raise InvalidInputError("sensitivities take the place of an objective; send one or the other.")
        _check_options(objective, clusters, targets is not None, intercept)
        if targets is not None:
            targets = of_items(as_vector(targets, "targets"), "targets")
            if objective == "logistic_regression":
                targets = _as_classes(targets, rows)
        counted: np.ndarray | bool = True
        n_weighted = len(matrix if rows is None else rows)
        if weights is not None:
            weights = of_items(as_vector(weights, "weights", non_negative=True), "weights")
            counted = weights > 0
            n_weighted = int(np.count_nonzero(counted))
            if n_weighted == 0:
                raise InvalidInputError("weights are all 0; at least one must be above 0.")
            _require_range(weights, rows, counted, "weights", "use 0 to leave an item out")
        if sensitivities is not None:
            sensitivities = of_items(as_vector(sensitivities, "sensitivities", non_negative=True), "sensitivities")
            advice = "an item that is never drawn biases every sum, so give it a small sensitivity, or a weight of 0"
            _require_range(sensitivities, rows, counted, "sensitivities", advice)
        return cls(
            features=matrix,
            rows=rows,
            objective=objective,
            clusters=1 if clusters is None else int(clusters),
            intercept=objective == "logistic_regression" or bool(intercept),
            targets=targets,
            weights=weights,
            sensitivities=sensitivities,
            strata=None if strata is None else of_items(as_labels(strata), "strata"),
            include=_included(included, rows, weights),
            n_weighted=n_weighted,
        )

    @property
    def n_items(self) -> int:
        return len(self.features if self.rows is None else self.rows)

    @property
    def dimension(self) -> int:
        return self.features.shape[1]

    @property
    def is_regression(self) -> bool:
        return self.targets is not None

    @property
    def shape(self) -> Shape:
        return Shape.of(self.n_items, self.dimension, self.objective, self.clusters)

    def rows_of(self, items: Indices) -> Indices:
        """The rows of `features` that hold those `items`."""
        return items if self.rows is None else self.rows[items]

    def weights_of(self, rows: Indices) -> Floats:
        """The weights of `rows`, of any shape: 1 where none were given."""
        return np.ones(rows.shape) if self.weights is None else self.weights[rows]

    def targets_of(self, rows: Indices | slice) -> Floats:
        """The targets of `rows` in a regression; classes are -1 and 1."""
        assert self.targets is not None
        return self.targets[rows]


def require_some(features: Floats) -> Floats:
    """`features`, unless they are empty."""
    if features.size == 0:
        raise InvalidInputError(f"features has shape {features.shape}; send at least one row and one column.")
    return features


def require_count(value: object, name: str) -> None:
    """Refuse anything but a whole number from 1."""
    if not isinstance(value, int | np.integer) or value < 1:
        raise InvalidInputError(f"{name} is {value!r}; it must be a whole number, 1 or more.")


def as_labels(strata: ArrayLike) -> np.ndarray:
    """`strata` as a flat array that can be sorted. Labels of mixed types, such as text with gaps, become text."""
    labels = np.asarray(strata)
    if labels.ndim != 1:
        raise InvalidInputError(f"strata must be a flat list of labels, one an item, but has shape {labels.shape}.")
    return labels.astype(str) if labels.dtype == object else labels


def numbered(labels: np.ndarray) -> Indices:
    """Each label's number, in order of first appearance, so that renaming them changes no draw."""
    _, firsts, numbers = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[numbers]


def _narrow(
    n_rows: int, candidates: ArrayLike | None, excluded: Indices
) -> tuple[Indices | None, Callable[[np.ndarray, str], np.ndarray]]:
    """The rows in use, or None for all; and a function that takes their entries from a column with the given name."""
    rows, places, n_candidates = None, None, n_rows
    if candidates is not None:
        listed = as_indices(candidates, "candidates", n_rows)
        (rows, places), n_candidates = np.unique(listed, return_index=True), len(listed)
        kept = ~np.isin(rows, excluded)
        rows, places = rows[kept], places[kept]
    elif len(excluded):
        rows = places = np.delete(np.arange(n_rows), excluded)
    if rows is not None and not len(rows):
        raise InvalidInputError("No item is left to draw from: every candidate is excluded, or there is none.")

    def of_items(column: np.ndarray, name: str) -> np.ndarray:
        if len(column) not in (n_candidates, n_rows):
            counts = f"{n_rows} items" + ("" if candidates is None else f" and {n_candidates} candidates")
            raise InvalidInputError(f"{name} has {len(column)} numbers, but there are {counts}; send one for each.")
        return column if rows is None else frozen(column[places if len(column) == n_candidates else rows])

    return rows, of_items


def _included(include: Indices, rows: Indices | None, weights: Floats | None) -> Indices:
    """The positions of the rows in `include` among the items."""
    if rows is not None and not (inside := np.isin(include, rows)).all():
        raise InvalidInputError(f"include holds row {include[inside.argmin()]}, which is excluded or not a candidate.")
    positions = include if rows is None else np.searchsorted(rows, include)
    if weights is not None and not weights[positions].all():
        raise InvalidInputError(f"include holds row {include[weights[positions].argmin()]}, whose weight is 0.")
    return positions


def _row(item: int, rows: Indices | None) -> int:
    return item if rows is None else int(rows[item])


def _check_options(objective: str | None, clusters: int | None, has_targets: bool, intercept: bool | None) -> None:
    if objective is not None and objective not in get_args(Objective):
        raise InvalidInputError(f"objective is {objective!r}; choose one of {', '.join(get_args(Objective))}.")
    chosen = "your own sensitivities" if objective is None else f"objective {objective}"
    regression = objective in REGRESSIONS
    if clusters is not None:
        require_count(clusters, "clusters")
        if objective not in ("kmeans", "kmedians"):
            raise InvalidInputError(f"clusters goes with objective kmeans or kmedians, not with {chosen}.")
    if regression and not has_targets:
        raise InvalidInputError(f"{chosen} needs targets, one per item.")
    if has_targets and not regression:
        raise InvalidInputError(f"targets go with linear_regression or logistic_regression, not with {chosen}.")
    if intercept is not None and objective != "linear_regression":
        raise InvalidInputError(f"intercept goes with objective linear_regression, not with {chosen}.")


def _as_classes(targets: Floats, rows: Indices | None) -> Floats:
    low, high = targets.min(), targets.max()
    between = (targets > low) & (targets < high)
    if between.any():
        row = int(between.argmax())
        raise InvalidInputError(
            f"logistic_regression takes two classes, but targets holds {low:g}, {high:g} and, at row "
            f"{_row(row, rows)}, {targets[row]:g}. Send one class against the rest, or your own sensitivities."
        )
    return frozen(np.where(targets == high, 1.0, -1.0))


def _require_range(values: Floats, rows: Indices | None, counted: np.ndarray | bool, name: str, advice: str) -> None:
    outside = counted & ((values < _SMALLEST) | (values > _LARGEST))
    if outside.any():
        row = int(outside.argmax())
        raise InvalidInputError(
            f"{name} is {values[row]:g} at row {_row(row, rows)}, outside {_SMALLEST:g} to {_LARGEST:g}; {advice}."
        )
