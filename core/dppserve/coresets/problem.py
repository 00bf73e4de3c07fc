"""What a coreset must stand in for: the items, their weights and the objective, checked once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels.labels import Filter
from dppserve.runtime.arrays import Floats, Indices, as_indices, as_vector, frozen
from dppserve.runtime.memo import cached_property
from dppserve.tables import as_features

Objective = Literal["kmeans", "kmedians", "linear_regression", "logistic_regression", "uniform"]
REGRESSIONS = ("linear_regression", "logistic_regression")

# Products and ratios of numbers in this range stay clear of underflow and overflow.
_SMALLEST, _LARGEST = 1e-50, 1e50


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
        objective = _checked_objective(objective, sensitivities is not None, clusters, targets is not None, intercept)
        sent = None if candidates is None else as_indices(candidates, "candidates", n_rows)
        included = np.unique(as_indices(include, "include", n_rows))
        rows = _rows_in_use(n_rows, sent, filter, included, as_indices(exclude, "exclude", n_rows))

        def of_items(column: np.ndarray, name: str) -> np.ndarray:
            column = one_a_row(column, name, n_rows, sent)
            return column if rows is None else frozen(column[rows])

        def numbers(column: ArrayLike | None, name: str) -> Floats | None:
            return None if column is None else of_items(as_vector(column, name, non_negative=name != "targets"), name)

        return cls(
            features=matrix,
            rows=rows,
            objective=objective,
            clusters=int(clusters or 1),
            intercept=bool(intercept),
            targets=numbers(targets, "targets"),
            weights=numbers(weights, "weights"),
            sensitivities=numbers(sensitivities, "sensitivities"),
            strata=None if strata is None else of_items(as_labels(strata), "strata"),
            include=included if rows is None else np.searchsorted(rows, included),
        )._checked()

    @property
    def n_items(self) -> int:
        return len(self.features if self.rows is None else self.rows)

    @cached_property
    def n_weighted(self) -> int:
        """How many items can be drawn."""
        return self.n_items if self.weights is None else int(np.count_nonzero(self.weights > 0))

    def rows_of(self, items: Indices) -> Indices:
        """The rows of `features` that hold those `items`."""
        return items if self.rows is None else self.rows[items]

    def weights_of(self, items: Indices) -> Floats:
        """The weights of `items`, of any shape: 1 where none were given."""
        return np.ones(items.shape) if self.weights is None else self.weights[items]

    def _checked(self) -> "CoresetProblem":
        """This problem unless its numbers are unusable, with any classes as -1 and 1."""
        if not self.n_weighted:
            raise InvalidInputError("weights are all 0; at least one must be above 0.")
        if len(weightless := self.rows_of(self.include[self.weights_of(self.include) == 0])):
            raise InvalidInputError(f"include holds row {weightless[0]}, whose weight is 0.")
        self._require_range(self.weights, "weights", "use 0 to leave an item out")
        advice = "an item that is never drawn biases every sum, so give it a small sensitivity, or a weight of 0"
        self._require_range(self.sensitivities, "sensitivities", advice)
        if self.objective != "logistic_regression" or self.targets is None:
            return self
        low, high = self.targets.min(), self.targets.max()
        if len(between := np.flatnonzero((self.targets > low) & (self.targets < high))):
            raise InvalidInputError(
                f"logistic_regression takes two classes, but targets holds {low:g}, {high:g} and, at row "
                f"{self.rows_of(between)[0]}, {self.targets[between[0]]:g}. "
                "Send one class against the rest, or your own sensitivities."
            )
        return replace(self, targets=frozen(np.where(self.targets == high, 1.0, -1.0)))

    def _require_range(self, values: Floats | None, name: str, advice: str) -> None:
        if values is not None:
            outside = np.flatnonzero((values < _SMALLEST) | (values > _LARGEST))
            if len(outside := outside[self.weights_of(outside) > 0]):
                raise InvalidInputError(
                    f"{name} is {values[outside[0]]:g} at row {self.rows_of(outside)[0]}, outside {_SMALLEST:g} to "
                    f"{_LARGEST:g}; {advice}."
                )


def require_some(features: Floats) -> Floats:
    """`features`, unless they are empty."""
    if features.size == 0:
        raise InvalidInputError(f"features has shape {features.shape}; send at least one row and one column.")
    return features


def require_count(value: object, name: str) -> None:
    """Refuse anything but a whole number from 1."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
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


def one_a_row(column: np.ndarray, name: str, n_rows: int, candidates: Indices | None) -> np.ndarray:
    """`column` by row, whether it came so or with an entry for each of `candidates`, of which -1 names no row."""
    if candidates is not None and len(column) == len(candidates):
        by_row = np.zeros(n_rows + 1, column.dtype)
        by_row[candidates[::-1]] = column[::-1]  # Of a repeated candidate the first counts.
        return by_row[:-1]
    if len(column) != n_rows:
        counts = f"{n_rows} items" + ("" if candidates is None else f" and {len(candidates)} candidates")
        raise InvalidInputError(f"{name} has {len(column)} numbers, but there are {counts}; send one for each.")
    return column


def _rows_in_use(
    n_rows: int, candidates: Indices | None, filter: Sequence[Filter], include: Indices, exclude: Indices
) -> Indices | None:
    """The rows that a coreset stands for, or None for all. An included row need not pass the `filter`."""
    if candidates is None and not filter and not len(exclude):
        return None
    is_used = np.full(n_rows, candidates is None)
    if candidates is not None:
        is_used[candidates] = True
    is_used[exclude] = False
    if len(outside := include[~is_used[include]]):
        raise InvalidInputError(f"include holds row {outside[0]}, which is excluded or not a candidate.")
    for rule in filter:
        is_used &= rule.matches(n_rows)
    is_used[include] = True
    if not is_used.any():
        raise InvalidInputError("No item is left to draw from: every candidate is excluded, or there is none.")
    return np.flatnonzero(is_used)


def _checked_objective(
    objective: Objective | None, has_own: bool, clusters: int | None, has_targets: bool, intercept: bool | None
) -> Objective | None:
    """`objective` with its default, if the options suit it. It is None for a caller who `has_own` sensitivities."""
    if objective is None:
        objective = None if has_own else "kmeans"
    elif has_own:
        raise InvalidInputError("sensitivities take the place of an objective; send one or the other.")
    elif objective not in get_args(Objective):
        raise InvalidInputError(f"objective is {objective!r}; choose one of {', '.join(get_args(Objective))}.")
    chosen = "your own sensitivities" if has_own else f"objective {objective}"
    if clusters is not None:
        require_count(clusters, "clusters")
        if objective not in ("kmeans", "kmedians"):
            raise InvalidInputError(f"clusters goes with objective kmeans or kmedians, not with {chosen}.")
    if objective in REGRESSIONS and not has_targets:
        raise InvalidInputError(f"{chosen} needs targets, one per item.")
    if has_targets and objective not in REGRESSIONS:
        raise InvalidInputError(f"targets go with linear_regression or logistic_regression, not with {chosen}.")
    if intercept is not None and objective != "linear_regression":
        raise InvalidInputError(f"intercept goes with objective linear_regression, not with {chosen}.")
    return objective
