"""What a coreset must stand in for: the items, their weights and the objective, checked once."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats, Indices, as_matrix, as_vector, frozen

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

    `objective` is None when the caller gave `sensitivities` in its place.
    """

    features: Floats
    objective: Objective | None
    clusters: int
    intercept: bool
    targets: Floats | None
    weights: Floats | None
    sensitivities: Floats | None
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
        check_features: bool = True,
    ) -> "CoresetProblem":
        """Check `features` (n, d) and the options. `targets`, `weights` and `sensitivities` have shape (n,).

        `objective` defaults to "kmeans" and `clusters` to 1. `intercept` adds a constant to a linear regression.
        An item of weight 0 is never drawn. `check_features=False` takes a finite float32 or float64 array unread.
        """
        matrix = as_matrix(features, "features") if check_features else frozen(np.asarray(features))
        n_items = len(require_some(matrix))
        if sensitivities is None:
            objective = "kmeans" if objective is None else objective
        elif objective is not None:
            raise InvalidInputError("sensitivities take the place of an objective; send one or the other.")
        _check_options(objective, clusters, targets is not None, intercept)
        if targets is not None:
            targets = as_vector(targets, "targets", n_items)
            if objective == "logistic_regression":
                targets = _as_classes(targets)
        counted: np.ndarray | bool = True
        n_weighted = n_items
        if weights is not None:
            weights = as_vector(weights, "weights", n_items, non_negative=True)
            counted = weights > 0
            n_weighted = int(np.count_nonzero(counted))
            if n_weighted == 0:
                raise InvalidInputError("weights are all 0; at least one must be above 0.")
            _require_range(weights, counted, "weights", "use 0 to leave an item out")
        if sensitivities is not None:
            sensitivities = as_vector(sensitivities, "sensitivities", n_items, non_negative=True)
            advice = "an item that is never drawn biases every sum, so give it a small sensitivity, or a weight of 0"
            _require_range(sensitivities, counted, "sensitivities", advice)
        clusters = 1 if clusters is None else int(clusters)
        has_intercept = objective == "logistic_regression" or bool(intercept)
        return cls(matrix, objective, clusters, has_intercept, targets, weights, sensitivities, n_weighted)

    @property
    def n_items(self) -> int:
        return len(self.features)

    @property
    def dimension(self) -> int:
        return self.features.shape[1]

    @property
    def is_regression(self) -> bool:
        return self.targets is not None

    @property
    def shape(self) -> Shape:
        return Shape.of(self.n_items, self.dimension, self.objective, self.clusters)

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


def _as_classes(targets: Floats) -> Floats:
    low, high = targets.min(), targets.max()
    between = (targets > low) & (targets < high)
    if between.any():
        row = int(between.argmax())
        raise InvalidInputError(
            f"logistic_regression takes two classes, but targets holds {low:g}, {high:g} and, at row {row}, "
            f"{targets[row]:g}. Send one class against the rest, or your own sensitivities."
        )
    return frozen(np.where(targets == high, 1.0, -1.0))


def _require_range(values: Floats, counted: np.ndarray | bool, name: str, advice: str) -> None:
    outside = counted & ((values < _SMALLEST) | (values > _LARGEST))
    if outside.any():
        row = int(outside.argmax())
        raise InvalidInputError(
            f"{name} is {values[row]:g} at row {row}, outside {_SMALLEST:g} to {_LARGEST:g}; {advice}."
        )
