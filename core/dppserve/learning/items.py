"""The items that observations name, as the numbers that a likelihood reads, and back to qualities."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import InvalidInputError
from dppserve.kernels import Similarity
from dppserve.learning.observations import Checked, Observation, check_observations, grouped
from dppserve.runtime.arrays import Floats, Indices, as_matrix, as_vector

# The log L_ii of an item of quality 0.
_NEVER = -1e6
_SINGULAR = 1e-10
# Added to the diagonal of C, so that the search can pass through settings where it is singular to rounding.
_JITTER = 1e-12
_MAX_LOG_QUALITY = 700.0
_ROWS_AT_ONCE = 8192


class NamedItems:
    """`observations` are renumbered over the items that they name, so that the catalogue's size no longer counts.

    log L_ii = offsets + design @ coefficients + sharpness · z. The design's columns are a constant, and the quality
    features at mean 0 and deviation 1. Candidates that the data lacks come last, with zeros in both.
    """

    def __init__(
        self,
        similarity: Similarity,
        observations: Sequence[Observation],
        quality: ArrayLike | None = None,
        features: ArrayLike | None = None,
    ) -> None:
        n = similarity.n_items
        with np.errstate(divide="ignore"):
            self._log_quality = np.log(
                np.ones(n) if quality is None else as_vector(quality, "quality", n, non_negative=True)
            )
        self._features = np.empty((n, 0)) if features is None else as_matrix(features, "quality_features")
        if len(self._features) != n:
            raise InvalidInputError(
                f"quality_features has {len(self._features)} rows, but there are {n} items; send one per item."
            )
        checked = check_observations(observations, n)
        lists = {id(seen.rows): seen.rows for seen in checked}
        named = np.unique(np.concatenate([[-1], *lists.values()]))[1:]
        if not len(named):
            raise InvalidInputError("observations name no item of the data, so there is nothing to fit.")
        n_missing = max(int((rows < 0).sum()) for rows in lists.values())
        for key, rows in lists.items():
            lists[key] = np.where(rows < 0, len(named) - 1 + np.cumsum(rows < 0), np.searchsorted(named, rows))
        self.observations = [replace(seen, rows=lists[id(seen.rows)]) for seen in checked]
        self.similarity = similarity.take(np.append(named, np.full(n_missing, -1)))
        offsets = np.pad(2 * self._log_quality[named], (0, n_missing)) + self.similarity.log_diagonal()
        self.offsets: Floats = np.maximum(offsets, _NEVER)
        self.typical_offset = float(np.median(self.offsets[: len(named)]))

        values = self._features[named].astype(np.float64)
        values /= (units := np.maximum(np.abs(values).max(axis=0), 1e-280))  # So that no square overflows.
        means, deviations = values.mean(axis=0), np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), np.inf)
        self._means, self._deviations = means * units, deviations * units
        self.design = np.zeros((len(offsets), 1 + len(units)))
        self.design[: len(named), 0], self.design[: len(named), 1:] = 1.0, (values - means) / deviations

    def widened(self, log_factor: float) -> Similarity:
        """The similarity with its bandwidth multiplied by exp(`log_factor`)."""
        kernel, form = self.similarity.kernel, self.similarity.form
        if not log_factor or kernel is None or kernel.bandwidth is None:
            return self.similarity
        bandwidth = min(max(kernel.bandwidth * float(np.exp(log_factor)), 1e-300), 1.7e308)
        return Similarity.of_checked_features(form.data, replace(kernel, bandwidth=bandwidth), form.rows)

    def correlations(self, rows: Indices, log_factor: float) -> Floats:
        """The unit-diagonal similarities C (g, n, n) within each of g lists of `rows`, at a widened bandwidth."""
        blocks = self.widened(log_factor).correlations_among(rows)
        np.einsum("gii->gi", blocks)[:] = 1 + _JITTER
        return blocks

    def is_choice(self, seen: Checked) -> bool:
        """Whether an observation chooses something, and nothing of quality 0."""
        return len(seen.chosen) > 0 and self.offsets[seen.rows[seen.chosen]].min() > _NEVER

    def are_possible(self, observations: list[Checked], log_factor: float) -> NDArray[np.bool_]:
        """Whether each chosen subset has a determinant that rounding can tell from 0."""
        possible = np.ones(len(observations), np.bool_)
        for size, numbers in grouped(len(seen.chosen) for seen in observations).items():
            if size:
                rows = np.stack([observations[number].rows[observations[number].chosen] for number in numbers])
                least = np.linalg.eigvalsh(self.correlations(rows, log_factor))[:, 0]
                possible[numbers] = (least > _SINGULAR) & (self.offsets[rows].min(axis=1) > _NEVER)
        return possible

    def quality(self, coefficients: Floats, notes: list[str]) -> tuple[Floats, Floats, float]:
        """Every item's quality, the features' weights and the intercept, for the design's `coefficients` in log q."""
        weights, logs = coefficients[1:] / self._deviations, self._log_quality + coefficients[0]
        with np.errstate(over="ignore", invalid="ignore"):
            for begin in range(0, len(logs), _ROWS_AT_ONCE):
                rows = slice(begin, begin + _ROWS_AT_ONCE)
                logs[rows] += (self._features[rows] - self._means) @ weights
        possible = np.isfinite(self._log_quality)
        if extreme := int((possible & ~(np.abs(logs) <= _MAX_LOG_QUALITY)).sum()):
            notes.append(f"{extreme:,} items have a quality beyond exp(±{_MAX_LOG_QUALITY:g}), and are held at that.")
        quality = np.exp(np.clip(np.nan_to_num(logs), -_MAX_LOG_QUALITY, _MAX_LOG_QUALITY)) * possible
        return quality, weights, float(coefficients[0] - self._means @ weights)
