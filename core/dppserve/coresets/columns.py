"""Column subset selection by the projection DPP on the top right singular vectors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from dppserve.coresets.loss import Frame
from dppserve.coresets.problem import require_count, require_some
from dppserve.errors import RankError
from dppserve.kernels import Kernel, Similarity
from dppserve.linalg.algebra import factorised
from dppserve.runtime.arrays import Floats, Indices, Seed
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import DENSE_SECONDS, Cost
from dppserve.samplers.spectral import Ensemble, draw_seconds
from dppserve.spectra import decompose
from dppserve.spectra.decomposition import decomposition_cost
from dppserve.spectra.spectrum import Spectrum
from dppserve.tables import as_features

_TIE = 1e-9


@dataclass(frozen=True)
class ColumnSubset:
    """Columns C of X, with `error` ‖X - P_C X‖ in the Frobenius norm, and `pca_error` the least at their rank.

    The relative errors are those over ‖X‖.
    """

    indices: Indices
    error: float
    relative_error: float
    pca_error: float
    pca_relative_error: float
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ColumnSelector:
    """X = Q `factor` diag(2 `reach`) with Q orthonormal, and the `spectrum` of XᵀX. It can be cached.

    >>> ColumnSelector.of([[3.0, 0.0], [0.0, 4.0]]).sample(1)[0].indices
    array([1])
    """

    factor: Floats
    reach: Floats
    spectrum: Spectrum

    @classmethod
    def of(cls, features: ArrayLike) -> "ColumnSelector":
        """Factorise `features` (n, d), uncentred, in O(n d min(n, d))."""
        matrix = require_some(as_features(features))
        frame = Frame.of(matrix, centred=False, by_column=True)
        factor = factorised(_scaled_block, *matrix.shape, matrix, frame)[0]
        if not len(factor):
            raise RankError("features are all 0, so their rank is 0 and there is no column to choose.")
        log_scales = np.log(frame.reach) - np.log(frame.reach.max())
        return cls(factor, frame.reach, decompose(Similarity.of_features(factor.T, Kernel("linear")), log_scales))

    @staticmethod
    def cost(n_rows: int, width: int) -> Cost:
        """Of `of`."""
        rank = min(n_rows, width)
        passes = Cost(
            n_rows * width * (5e-9 + 2 * DENSE_SECONDS * rank), 100 * rank * width + min(8e6, 24 * n_rows * width)
        )
        return passes + decomposition_cost(width, rank)

    @staticmethod
    def sample_cost(n_rows: int, width: int, size: int, n_samples: int) -> Cost:
        """Of `sample`."""
        rank = min(n_rows, width)
        size = min(size, rank)
        each = 1e-4 + draw_seconds(size, rank) + rank * width * (1e-8 + 4 * DENSE_SECONDS * size)
        return Cost(1e-3 + n_samples * each, 32 * rank * width + n_samples * (500 + 24 * size))

    def sample(self, size: int, n_samples: int = 1, *, rng: Seed = None) -> list[ColumnSubset]:
        """Subsets with P(C) = det(V_C)², V (d, size) holding the top right singular vectors. Exact.

        Each costs O(size d min(n, d)), for its error.
        """
        require_count(size, "size")
        require_count(n_samples, "n_samples")
        if size > self.spectrum.rank:
            raise RankError(
                f"size is {size}, above the rank of the features, {self.spectrum.rank}. "
                "That many columns already give the others exactly; ask for no more."
            )
        top, notes = self._top(size)
        total, unit = self._norm(self.factor), float(self.reach.max())
        best = float(np.exp(np.logaddexp.reduce(self.spectrum.log_values[size:]) / 2))
        subsets: list[ColumnSubset] = []
        for columns in Ensemble(top, size).sample(n_samples, rng=rng):
            report("errors", len(subsets), n_samples)
            basis = np.linalg.qr(self.factor[:, columns])[0]
            residual = self.factor - basis @ (basis.T @ self.factor)
            residual[:, columns] = 0.0
            error = self._norm(residual)
            subsets.append(ColumnSubset(columns, 2 * error * unit, error / total, 2 * best * unit, best / total, notes))
        return subsets

    def _top(self, size: int) -> tuple[Spectrum, tuple[str, ...]]:
        """The top `size` vectors, always chosen; or those above a tie at the cut, and a random part of the tied."""
        gaps = self.spectrum.log_values - self.spectrum.log_values[size - 1]
        above, through = int(np.count_nonzero(gaps > _TIE)), int(np.count_nonzero(gaps >= -_TIE))
        if through == size:
            return Spectrum.projection(self.spectrum.vectors[:, :size]), ()
        log_values = np.where(np.arange(through) < above, np.inf, 0.0)
        note = f"Singular values {above + 1} to {through} are tied at the cut, so their vectors are treated alike."
        return Spectrum.of_eigenvectors(np.array(self.spectrum.vectors[:, :through]), log_values), (note,)

    def _norm(self, columns: Floats) -> float:
        """The Frobenius norm of `columns` at their true scales, in units of twice the largest reach."""
        return float(np.hypot.reduce(np.linalg.norm(columns, axis=0) * (self.reach / self.reach.max())))


def _scaled_block(start: int, stop: int, features: Floats, frame: Frame) -> Floats:
    return frame.rows(features, np.arange(start, stop))
