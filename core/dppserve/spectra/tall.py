"""The spectrum of B Bᵀ from a tall factor B (n, d), in O(n d²) and without an n x n matrix."""

import math
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from dppserve.kernels import Kernel, entries
from dppserve.kernels.approximations import Landmarks
from dppserve.kernels.entries import Form, every_row, scaled_rows
from dppserve.linalg.graded import ROUNDING, eliminate, graded_svd
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate, for_blocks, map_blocks
from dppserve.runtime.compiling import compiled
from dppserve.runtime.memo import Memo, forgetful

EPSILON = float(np.finfo(float).eps)

# The least ratios of singular values that one Gram matrix, and two in turn, resolve to about eight digits.
_GRAM_REACH = 1e-4
_SECOND_GRAM_REACH = 1e-8
# Rows whose log weights differ by less cannot hide a direction from the rank, or turn rounding error into one.
_MILD_SPREAD = math.log(1e3)
# Columns whose lengths differ by less are decomposed as they are, which saves a second decomposition.
_LIKE_COLUMNS = 300.0
# The eigenvectors of a factor with more numbers are too large to share between replicas, so its rotation is kept too.
_SHARED_FROM = 1 << 22


@dataclass(frozen=True)
class Factor:
    """B_i = exp(log_quality_i) sqrt(S_ii) f_i, where f_i has unit length and F Fᵀ is the correlation matrix.

    f_i is the direction of the item's own features or, given `landmarks`, of its features in their span.
    `floor` is the squared error of f_i. Missing items have a zero row. Rows are made a block at a time.
    """

    form: Form
    log_quality: Floats | None
    floor: float = 0.0
    landmarks: Landmarks | None = None

    @classmethod
    def of_rows(cls, rows: Floats, log_quality: Floats | None, floor: float = 0.0) -> "Factor":
        """B = diag(exp(log_quality)) rows."""
        return cls(Form(entries.LINEAR, frozen(rows), frozen(every_row(len(rows))), 0.0), log_quality, floor)

    @property
    def shape(self) -> tuple[int, int]:
        """That of B."""
        return len(self.form.rows), self.form.data.shape[1] if self.landmarks is None else len(self.landmarks.rows)

    def log_weights(self, start: int = 0, stop: int | None = None) -> Floats:
        """log ‖B_i‖ for a range of items."""
        part = self.form._replace(rows=self.form.rows[start:stop])
        log_weights = np.where(part.rows < 0, -np.inf, 0.5 * entries.log_diagonals(part))
        return log_weights if self.log_quality is None else log_weights + self.log_quality[start:stop]

    def block(self, start: int, stop: int, log_unit: float | None) -> Floats:
        """The rows B_i in units of exp(log_unit), or for None the rows f_i. It may be a view of the data."""
        part, log_factors = self.form._replace(rows=self.form.rows[start:stop]), np.zeros(stop - start)
        if log_unit is not None:
            log_factors += (0.0 if self.log_quality is None else self.log_quality[start:stop]) - log_unit
        if self.landmarks is not None:
            log_factors += 0.0 if log_unit is None else 0.5 * entries.log_diagonals(part)
            return self.landmarks.features(part) * np.exp(log_factors)[:, None]
        is_plain = part.kind == entries.LINEAR and log_unit == 0 and self.log_quality is None
        if is_plain and np.array_equal(part.rows, np.arange(start, stop)):
            return np.asarray(part.data[start:stop], np.float64)
        return scaled_rows(part, log_factors, log_unit is None)

    def times(self, matrix: Floats | None, log_unit: float | None) -> Floats:
        """All the rows that `block` gives, times `matrix` if there is one."""
        n_items, width = self.shape
        result = allocate((n_items, width if matrix is None else matrix.shape[1]))
        for_blocks("eigenvectors", _product_block, n_items, 8 * width, self, log_unit, matrix, result)
        return result

    def gram(self, stretch: Floats | None, log_unit: float) -> Floats:
        """AᵀA, for the A that `times` would give."""
        n_items, width = self.shape
        blocks = map_blocks("gram", _gram_block, n_items, 8 * width, self, log_unit, stretch)
        return sum(blocks, np.zeros((width, width) if stretch is None else (stretch.shape[1],) * 2))

    def eliminated(self) -> tuple[Floats, Floats, Floats]:
        """What `linalg.graded.eliminate` makes of B."""
        return eliminate(self.times(None, None), self.log_weights(), self.floor)


@dataclass(frozen=True)
class Rotation:
    """The small half of a decomposition: the eigenvectors are B @ `matrix` (d, r).

    `strengths` (r,) are B's singular values once its columns are on one scale, relative to the largest.
    """

    matrix: Floats
    log_values: Floats
    strengths: Floats


def eigenpairs(factor: Factor, memo: Memo = forgetful) -> tuple[Floats, Floats, Floats]:
    """Eigenvectors (n, r), falling log eigenvalues, and the `uncertainty` that `Spectrum` describes."""
    (n_items, width), least, most = factor.shape, 0.0, 0.0
    if factor.log_quality is not None or factor.form.kind in entries.SCALED_KINDS:
        ranges = np.array([*map_blocks("weights", _weight_range, n_items, 8 * width, factor), (np.inf, -np.inf)])
        least, most = (ranges[:, 0].min(), ranges[:, 1].max()) if np.isfinite(ranges).any() else (0.0, 0.0)
    graded = most - least > _MILD_SPREAD
    if width <= n_items and not (graded and factor.floor):
        log_unit = most if graded or abs(most) > 20 else 0.0
        shared = memo if n_items * width > _SHARED_FROM else forgetful
        rotation = shared("rotation", Rotation, lambda: _rotation(factor, log_unit, np.zeros(width)))
        full_rank = len(rotation.strengths) == width and rotation.strengths.min(initial=1.0) > _SECOND_GRAM_REACH
        if not graded or (full_rank and most - least < 300):
            return factor.times(rotation.matrix, log_unit), rotation.log_values, EPSILON / rotation.strengths

    multipliers, log_pivots, novelties = factor.eliminated()
    vectors, log_values = scaled_eigenpairs(multipliers, log_pivots)
    return vectors, log_values, factor.floor / np.minimum.accumulate(novelties)[: len(log_values)]


def scaled_eigenpairs(multipliers: Floats, log_pivots: Floats) -> tuple[Floats, Floats]:
    """Eigenvectors and falling log eigenvalues of X diag(exp(2 log_pivots)) Xᵀ, for well-conditioned X (n, k)."""
    reduced = Factor.of_rows(multipliers, None)
    rotation = _rotation(reduced, 0.0, log_pivots)
    return reduced.times(rotation.matrix, 0.0), rotation.log_values


def _rotation(factor: Factor, log_unit: float, log_scales: Floats) -> Rotation:
    """For B diag(exp(log_scales)): make B orthonormal, then decompose the small matrix that is left over."""
    gram = factor.gram(None, log_unit)
    live = np.flatnonzero(gram.diagonal() > 0)
    gram, matrix = gram if len(live) == len(gram) else gram[np.ix_(live, live)], np.zeros((len(gram), len(live)))
    if not len(live):
        return Rotation(matrix, np.zeros(0), np.zeros(0))
    norms = np.sqrt(gram.diagonal())
    if alike := norms.max() <= _LIKE_COLUMNS * norms.min() and not log_scales.any():
        norms[:] = norms.max()

    squares, axes = np.linalg.eigh(gram / norms / norms[:, None])
    if squares[0] > _GRAM_REACH**2 * squares[-1]:
        values, axes = np.sqrt(squares[::-1]), axes[:, ::-1]
    else:  # Stretch the weak directions and look again: two Gram matrices are as accurate as a QR factorisation.
        values = np.sqrt(np.maximum(squares, 1e-14 * squares[-1]))
        matrix[live] = axes / values / norms[:, None]
        squares, turn = np.linalg.eigh(factor.gram(matrix, log_unit))
        _, values, transposed = np.linalg.svd((turn * np.sqrt(np.maximum(squares, 0.0))).T * values)
        kept = values > ROUNDING * values[0]
        values, axes, matrix = values[kept], axes @ transposed[kept].T, matrix[:, kept]

    log_norms = np.log(norms) + log_scales[live]
    if alike:
        matrix[live], log_singular = axes / values / norms[0], np.log(values * norms[0])
    elif len(values) == len(live):  # In a triangle, light items keep their relative accuracy however small they are.
        order = np.argsort(-log_norms, kind="stable")
        triangle = np.asarray(np.linalg.qr((axes[order] * values).T, mode="r"))
        turn, log_singular = graded_svd(triangle, log_norms[order])
        matrix[live[order]] = np.linalg.solve(triangle, turn) / norms[order, None]
    else:
        turn, log_singular = graded_svd((axes * values).T, log_norms)
        matrix[live] = (axes / values / norms[:, None]) @ turn
    return Rotation(matrix, 2 * (log_singular + log_unit), values / values[0])


def _weight_range(start: int, stop: int, factor: Factor) -> tuple[float, float]:
    log_weights = factor.log_weights(start, stop)
    return float(log_weights.min(initial=np.inf, where=log_weights > -np.inf)), float(log_weights.max())


def _gram_block(start: int, stop: int, factor: Factor, log_unit: float, stretch: Floats | None) -> Floats:
    block = factor.block(start, stop, log_unit)
    block = block if stretch is None else block @ stretch
    return block.T @ block


def _product_block(
    start: int, stop: int, factor: Factor, log_unit: float | None, matrix: Floats | None, result: Floats
) -> None:
    if matrix is None:
        result[start:stop] = factor.block(start, stop, log_unit)
    else:
        np.matmul(factor.block(start, stop, log_unit), matrix, out=result[start:stop])


def explicit_width(form: Form) -> float:
    """How many explicit features the kernel has; infinite if it has none."""
    if form.kind == entries.POLYNOMIAL:
        return Kernel("polynomial", degree=int(form.parameter)).feature_count(form.data.shape[1])
    return form.data.shape[1] if form.kind <= entries.LINEAR else math.inf


def explicit_form(form: Form) -> Form:
    """A cosine or linear form with the same similarities, for a kernel with a finite `explicit_width`."""
    if form.kind != entries.POLYNOMIAL:
        return form
    monomials = allocate((len(form.rows), int(explicit_width(form))))
    for_blocks("monomials", _monomial_block, len(monomials), 8 * monomials.shape[1], form, monomials)
    rows = every_row(len(monomials))
    rows[form.rows < 0] = -1
    return Form(entries.LINEAR, frozen(monomials), frozen(rows), 0.0)


def _monomial_block(start: int, stop: int, form: Form, result: Floats) -> None:
    padded = np.column_stack([np.ones(stop - start), form.data[form.rows[start:stop]]])
    terms = np.array(list(combinations_with_replacement(range(padded.shape[1]), int(form.parameter))), np.int64)
    _multiply_out(frozen(padded), frozen(terms), np.asarray(result[start:stop]))


@compiled
def _multiply_out(variables: Floats, terms: Indices, monomials: Floats) -> None:
    for i in range(len(variables)):
        for term in range(len(terms)):
            product = 1.0
            for power in range(terms.shape[1]):
                product *= variables[i, np.uint64(terms[term, power])]
            monomials[i, term] = product
