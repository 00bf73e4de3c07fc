"""Low-rank stand-ins for a kernel, used only on request: random Fourier features and the Nyström method.

Each is fixed by the whole dataset and the kernel, so an item has the same features in every request.
"""

import math
from dataclasses import dataclass

import numpy as np

from dppserve.kernels import entries
from dppserve.kernels.entries import Form
from dppserve.kernels.kernel import Kernel
from dppserve.linalg.cholesky import pivoted_triangle, solve_rows
from dppserve.runtime.arrays import Floats, Indices, fixed_sample, frozen
from dppserve.runtime.blocks import allocate, for_blocks
from dppserve.runtime.compiling import lean_vectorised
from dppserve.runtime.cost import DENSE_SECONDS, Cost

_ERROR_SAMPLE = 300
_LANDMARK_TOLERANCE = 1e-10
_STEPS_A_TURN = 256
# The cosine and the sine at each step.
_CIRCLE = np.exp(2j * np.pi * np.arange(_STEPS_A_TURN) / _STEPS_A_TURN).view(np.float64).reshape(-1, 2)


@dataclass(frozen=True)
class Landmarks:
    """Rows Z (k,) of the data, and the Cholesky factor T (k, k) of their correlations."""

    rows: Indices
    triangle: Floats

    @classmethod
    def among(cls, pool: Form, tolerance: float, most: int | None = None) -> "Landmarks":
        """The greedy pivots of `pool`, until no item's novelty is above `tolerance`."""
        everything = np.arange(len(pool.rows))
        triangle, order = pivoted_triangle(entries.block(pool, everything, everything), tolerance)
        rank = triangle[:, :most].shape[1]
        return cls(pool.rows[order[:rank]], np.ascontiguousarray(triangle[:rank, :rank]))

    def features(self, form: Form) -> Floats:
        """F = C[:, Z] T⁻ᵀ (n, k) for the items of `form`. An item's novelty beside the landmarks is 1 - ‖F_i‖²."""
        count = len(form.rows)
        both = form._replace(rows=frozen(np.concatenate([form.rows, self.rows])))
        return solve_rows(self.triangle, entries.block(both, np.arange(count), np.arange(count, len(both.rows))))


def approximate(exact: Form, kernel: Kernel) -> tuple[Form, str, float]:
    """The stand-in that `kernel.approximation` names, as a linear kernel on (n, rank) features; a note; its error."""
    known = exact.rows >= 0
    rows = exact.rows[known]
    if kernel.approximation == "fourier":
        features = fourier_features(exact.data, kernel, rows)
    else:
        features = _nystrom_features(exact, kernel, rows)
    form = Form(entries.LINEAR, frozen(features), frozen(np.where(known, np.cumsum(known) - 1, -1)), 0.0)

    sample = fixed_sample(len(rows), _ERROR_SAMPLE)
    probe = exact._replace(rows=frozen(rows[sample]))
    scaled = features[sample] * np.exp(-0.5 * np.nan_to_num(entries.log_diagonals(probe), neginf=0.0))[:, None]
    everything = np.arange(len(sample))
    errors = scaled @ scaled.T - entries.block(probe, everything, everything)
    error = float(np.sqrt(np.mean(errors**2))) if len(sample) else 0.0
    note = (
        f"The kernel is a {kernel.approximation} approximation of rank {features.shape[1]}; on {len(sample)} items "
        f"its similarities have a root mean square error of {error:.2g} (at most {np.abs(errors).max(initial=0):.2g})."
    )
    return form, note, error


def approximation_cost(kernel: Kernel, n_items: int, n_rows: int, dimension: int) -> Cost:
    """What `approximate` costs for `n_rows` of a dataset's `n_items`."""
    assert kernel.rank is not None
    rank = float(kernel.rank if kernel.approximation == "fourier" else min(kernel.rank, n_items))
    pool = min(max(1000.0, 3 * rank), n_items) if kernel.approximation == "nystrom" else 0.0
    each = 2e-8 + DENSE_SECONDS * (dimension + min(rank, pool))
    seconds = (n_rows + _ERROR_SAMPLE) * rank * each + pool**2 * (3e-8 + DENSE_SECONDS * (dimension + pool))
    return Cost(seconds, 8 * rank * (n_rows + 2 * dimension) + 24 * pool**2)


def fourier_features(features: Floats, kernel: Kernel, rows: Indices | None = None) -> Floats:
    """F (n, rank) with E[F Fᵀ] = S, for a resolved kernel with a bandwidth and a rank. Costs O(n d rank).

    Frequencies come in cosine and sine pairs, so for an even rank the diagonal is exactly 1.
    """
    assert kernel.bandwidth is not None and kernel.rank is not None
    rows = np.arange(len(features)) if rows is None else rows
    rng = np.random.default_rng(0)
    shape = (features.shape[1], (kernel.rank + 1) // 2)
    frequencies = rng.standard_cauchy(shape) if kernel.type == "laplacian" else rng.standard_normal(shape)
    if kernel.type.startswith("matern"):  # their spectral density is Student's t
        freedom = 3 if kernel.type == "matern32" else 5
        frequencies /= np.sqrt(rng.chisquare(freedom, shape[1]) / freedom)
    phases = np.zeros(shape[1])
    if kernel.rank % 2:  # The last cosine has no sine beside it, and needs a random phase instead.
        phases[-1] = rng.random()
    result, frequencies = allocate((len(rows), kernel.rank)), frequencies / kernel.bandwidth / (2 * np.pi)
    for_blocks("fourier", _fourier_block, len(rows), 8 * kernel.rank, features, rows, frequencies, phases, result)
    return result


def _fourier_block(
    start: int, stop: int, features: Floats, rows: Indices, frequencies: Floats, phases: Floats, result: Floats
) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        turns = (features[rows[start:stop]] - features[0].astype(np.float64)) @ frequencies
    _write_waves(turns, phases, np.asarray(result[start:stop]))


@lean_vectorised
def _write_waves(turns: Floats, phases: Floats, waves: Floats) -> None:
    """Each row's cosines and then its sines. A table and short series are several times quicker than `math`."""
    count, scale = len(phases), math.sqrt(2 / waves.shape[1])
    for i in range(len(turns)):
        row, cosines, sines = turns[i], waves[i, :count], waves[i, count:]
        for j in range(count):
            turn = row[j] + phases[j] if abs(row[j]) < 1e15 else 0.0
            steps = (turn - np.rint(turn)) * _STEPS_A_TURN  # `floor` would lose a small negative turn's digits.
            rest = (steps - np.rint(steps)) * (2 * math.pi / _STEPS_A_TURN)
            square, step = rest * rest, np.uint32(np.int32(np.rint(steps)) & (_STEPS_A_TURN - 1))
            cosine = scale * (1 - square * (1 / 2 - square * (1 / 24 - square * (1 / 720))))
            sine = scale * rest * (1 - square * (1 / 6 - square * (1 / 120)))
            cosines[j] = cosine * _CIRCLE[step, 0] - sine * _CIRCLE[step, 1]
            row[j] = sine * _CIRCLE[step, 0] + cosine * _CIRCLE[step, 1]
        for j in range(len(sines)):
            sines[j] = row[j]


def _nystrom_features(exact: Form, kernel: Kernel, rows: Indices) -> Floats:
    """F with F Fᵀ = S[:, Z] S[Z, Z]⁻¹ S[Z, :]; the landmarks Z are the greedy pivots of a fixed sample."""
    assert kernel.rank is not None
    pool = fixed_sample(len(exact.data), max(1000, 3 * kernel.rank))
    landmarks = Landmarks.among(exact._replace(rows=frozen(pool)), _LANDMARK_TOLERANCE, kernel.rank)
    result = allocate((len(rows), len(landmarks.rows)))
    form = exact._replace(rows=frozen(rows))
    for_blocks("nystrom", _nystrom_block, len(rows), 8 * len(landmarks.rows), form, landmarks, result)
    return result


def _nystrom_block(start: int, stop: int, form: Form, landmarks: Landmarks, result: Floats) -> None:
    part = form._replace(rows=form.rows[start:stop])
    np.multiply(landmarks.features(part), np.exp(0.5 * entries.log_diagonals(part))[:, None], out=result[start:stop])
