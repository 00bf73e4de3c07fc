"""From a catalogue and its observations to the numbers that the likelihood reads, and back to qualities."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import InvalidInputError
from dppserve.kernels import Similarity
from dppserve.learning.likelihood import NamedItems, correlations_among
from dppserve.learning.observations import MAX_Z, Checked
from dppserve.runtime.arrays import Floats, Indices, as_matrix, as_vector

_NEVER = -1e6
_SINGULAR = 1e-10
_MAX_HALVINGS = 10
_MAX_LOG_QUALITY = 700.0
_ROWS_AT_ONCE = 8192


class QualityModel:
    """log q = log quality + a linear function of features, which the search sees at mean 0 and deviation 1."""

    def __init__(self, n_items: int, quality: ArrayLike | None, features: ArrayLike | None) -> None:
        given = np.ones(n_items) if quality is None else as_vector(quality, "quality", n_items, non_negative=True)
        with np.errstate(divide="ignore"):
            self.log_quality: Floats = np.log(given)
        self._features = np.empty((n_items, 0)) if features is None else as_matrix(features, "quality_features")
        if len(self._features) != n_items:
            raise InvalidInputError(
                f"quality_features has {len(self._features)} rows, but there are {n_items} items; send one per item."
            )

    def design(self, rows: Indices) -> Floats:
        """A constant and the features of `rows`, standardised over those rows."""
        features = self._features[rows].astype(np.float64)
        units = np.maximum(np.abs(features).max(axis=0), 1e-280)
        features /= units
        deviations = features.std(axis=0)
        deviations[np.ptp(features, axis=0) == 0] = np.inf
        self._means, self._deviations = features.mean(axis=0) * units, deviations * units
        return np.column_stack([np.ones(len(rows)), (features - features.mean(axis=0)) / deviations])

    def fitted(self, coefficients: Floats, notes: list[str]) -> tuple[Floats, Floats, float]:
        """Every item's quality, the weights and the intercept, for `coefficients` of the design's columns."""
        weights, logs = coefficients[1:] / self._deviations, self.log_quality + coefficients[0]
        with np.errstate(over="ignore", invalid="ignore"):
            for begin in range(0, len(logs), _ROWS_AT_ONCE):
                rows = slice(begin, begin + _ROWS_AT_ONCE)
                logs[rows] += (self._features[rows] - self._means) @ weights
        possible = np.isfinite(self.log_quality)
        if extreme := int((possible & ~(np.abs(logs) <= _MAX_LOG_QUALITY)).sum()):
            notes.append(f"{extreme:,} items have a quality beyond exp(±{_MAX_LOG_QUALITY:g}), and are held at that.")
        quality = np.exp(np.clip(np.nan_to_num(logs), -_MAX_LOG_QUALITY, _MAX_LOG_QUALITY)) * possible
        return quality, weights, float(coefficients[0] - self._means @ weights)


def restrict(
    similarity: Similarity, model: QualityModel, observations: list[Checked]
) -> tuple[NamedItems, list[Checked]]:
    """Renumber the observations over the items that they name, so that the catalogue's size no longer counts."""
    lists = {id(observation.rows): observation.rows for observation in observations}
    named = np.unique(np.concatenate([[-1], *lists.values()]))[1:]
    if not len(named):
        raise InvalidInputError("observations name no item of the data, so there is nothing to fit.")
    lists = {key: np.where(rows < 0, -1, np.searchsorted(named, rows)) for key, rows in lists.items()}
    similarity, design = similarity.take(named), model.design(named)
    offsets = np.maximum(2 * model.log_quality[named] + similarity.log_diagonal(), _NEVER)
    items = NamedItems(similarity, np.append(offsets, 0.0), np.vstack([design, np.zeros(design.shape[1])]))
    return items, [replace(observation, rows=lists[id(observation.rows)]) for observation in observations]


def keep_choices(items: NamedItems, observations: list[Checked]) -> list[Checked]:
    """The observations that choose something, and nothing of quality 0."""
    return [seen for seen in observations if len(seen.chosen) and items.offsets[seen.rows[seen.chosen]].min() > _NEVER]


def keep_possible(
    items: NamedItems, observations: list[Checked], can_narrow: bool, fixed_size: bool
) -> tuple[list[Checked], float, list[str]]:
    """The observations that some DPP can explain, the log factor on the bandwidth at which it does, and notes."""
    notes = []
    possible = are_possible(items, observations, -_MAX_HALVINGS * np.log(2) if can_narrow else 0.0)
    if not possible.all():
        notes.append(
            f"{int((~possible).sum()):,} observations, the first of them observations[{possible.argmin()}], are left "
            "out as impossible: they choose an item of quality 0, a zero vector, items that are the same, or more "
            "items than the kernel's rank."
        )
    kept = [observation for observation, keep in zip(observations, possible, strict=True) if keep]
    informative = [observation for observation in kept if len(observation.chosen if fixed_size else observation.rows)]
    if len(informative) < len(kept):
        what = "choose nothing, which says nothing at a fixed size" if fixed_size else "have no candidates"
        notes.append(f"{len(kept) - len(informative):,} observations are left out: they {what}.")
    if not any(len(observation.chosen) for observation in informative):
        raise InvalidInputError(" ".join(["observations hold no chosen item to learn from.", *notes]))
    if any(observation.z is not None and np.abs(observation.z).max() == MAX_Z for observation in informative):
        notes.append(f"Scores more than {MAX_Z:,.0f} deviations from the mean count as that far.")

    halvings = 0
    while can_narrow and halvings < _MAX_HALVINGS and not are_possible(items, informative, -halvings * np.log(2)).all():
        halvings += 1
    if halvings:
        notes.append(f"The default is scored at 1/{2**halvings} of its bandwidth, where every observation is possible.")
    return informative, -halvings * float(np.log(2)), notes


def are_possible(items: NamedItems, observations: list[Checked], log_factor: float) -> NDArray[np.bool_]:
    """Whether each chosen subset has a determinant that rounding can tell from 0."""
    similarity, possible = items.widened(log_factor), np.ones(len(observations), np.bool_)
    by_size = defaultdict(list)
    for number, observation in enumerate(observations):
        by_size[len(observation.chosen)].append(number)
    by_size.pop(0, None)
    for numbers in by_size.values():
        rows = np.stack([observations[number].rows[observations[number].chosen] for number in numbers])
        least = np.linalg.eigvalsh(correlations_among(similarity, rows))[:, 0]
        possible[numbers] = (least > _SINGULAR) & (items.offsets[rows].min(axis=1) > _NEVER)
    return possible
