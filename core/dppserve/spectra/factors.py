"""L as B Bᵀ, with B tall and produced one block of rows at a time."""

import math
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np

from dppserve.kernels import Kernel, Similarity, entries
from dppserve.kernels.entries import Form, every_row, scaled_rows
from dppserve.kernels.landmarks import Landmarks
from dppserve.kernels.similarity import entry_seconds
from dppserve.linalg.cholesky import NUMERICAL_ZERO
from dppserve.runtime.arrays import Floats, Indices, fixed_sample, frozen
from dppserve.runtime.blocks import allocate, for_blocks, map_blocks, report
from dppserve.runtime.compiling import compiled
from dppserve.runtime.cost import DENSE_SECONDS, Cost, announce

_FIRST_POOL = 800
_LARGEST_POOL = 6000
_LARGEST_NOVELTY_LEFT = 1e-12


@dataclass(frozen=True)
class Factor:
    """B_i = exp(log_quality_i) sqrt(S_ii) f_i, where f_i has unit length and F Fᵀ is the correlation matrix.

    f_i is the direction of the item's own features or, given `landmarks`, of its features in their span.
    `floor` is the squared error of f_i. Missing items have a zero row.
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
    def n_items(self) -> int:
        return len(self.form.rows)

    @property
    def width(self) -> int:
        return self.form.data.shape[1] if self.landmarks is None else len(self.landmarks.rows)

    def log_weights(self, start: int, stop: int) -> Floats:
        """log ‖B_i‖ for a range of items."""
        part = self.form._replace(rows=self.form.rows[start:stop])
        log_weights = np.where(part.rows < 0, -np.inf, 0.5 * entries.log_diagonals(part))
        return log_weights if self.log_quality is None else log_weights + self.log_quality[start:stop]

    def weight_range(self) -> tuple[float, float]:
        """The least and the largest finite log ‖B_i‖."""
        if self.log_quality is None and self.form.kind not in (entries.LINEAR, entries.POLYNOMIAL, entries.MATRIX):
            return 0.0, 0.0
        ranges = list(map_blocks("weights", _weight_range, self.n_items, 8 * self.width, self))
        least, most = min((low for low, _ in ranges), default=0.0), max((high for _, high in ranges), default=0.0)
        return (least, most) if least <= most else (0.0, 0.0)

    def directions(self, start: int, stop: int) -> Floats:
        """The rows f_i."""
        return self._scaled(start, stop, np.zeros(stop - start), unit=True)

    def block(self, start: int, stop: int, log_unit: float) -> Floats:
        """The rows B_i, in units of exp(log_unit)."""
        log_quality = np.zeros(stop - start) if self.log_quality is None else self.log_quality[start:stop]
        return self._scaled(start, stop, log_quality - log_unit, unit=False)

    def _scaled(self, start: int, stop: int, log_factors: Floats, *, unit: bool) -> Floats:
        part = self.form._replace(rows=self.form.rows[start:stop])
        if self.landmarks is None:
            return scaled_rows(part, log_factors, unit)
        log_roots = 0.0 if unit else 0.5 * entries.log_diagonals(part)
        return self.landmarks.features(part) * np.exp(log_factors + log_roots)[:, None]


def _weight_range(start: int, stop: int, factor: Factor) -> tuple[float, float]:
    log_weights = factor.log_weights(start, stop)
    return float(log_weights.min(initial=np.inf, where=log_weights > -np.inf)), float(log_weights.max())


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


def search_cost(n_items: int, seconds_an_entry: float) -> Cost:
    """About the least that `spanning_landmarks` costs: its first pool, and a pass over the items at a low rank."""
    return Cost(0.03 + (_FIRST_POOL**2 + 50 * n_items) * seconds_an_entry, 24 * _FIRST_POOL**2 + 16 * n_items)


def spanning_landmarks(similarity: Similarity, most: int) -> Landmarks | None:
    """Landmarks that leave no item more novelty than rounding error, or None if that takes more than `most`.

    They are fitted on a pool that grows by the items worst served, on ever more of the data. Costs O(n k (d + k)).
    """
    form = similarity.form
    known = form.rows if form.rows.min(initial=0) >= 0 else form.rows[form.rows >= 0]
    pool, tried = known[fixed_sample(len(known), _FIRST_POOL)], min(_FIRST_POOL, len(known))
    each = 1e-8 + entry_seconds(similarity.kernel, form.data.shape[1])
    for _ in range(20):
        report("landmarks", tried, len(known))
        announce("Finding the kernel's rank", Cost(len(pool) ** 2 * (each + 2e-11 * len(pool)), 24 * len(pool) ** 2))
        landmarks = Landmarks.among(form._replace(rows=frozen(pool)), NUMERICAL_ZERO)
        rank = len(landmarks.rows)
        if rank > most or rank > 0.9 * len(pool) or len(pool) > _LARGEST_POOL:
            return None
        tried = min(8 * tried, len(known))
        trial = form._replace(rows=frozen(known if tried == len(known) else known[fixed_sample(len(known), tried)]))
        announce("Finding the kernel's rank", Cost(tried * rank * (each + DENSE_SECONDS * rank / 2), 16 * tried))
        misfits = np.concatenate(list(map_blocks("landmarks", _misfits, tried, 8 * rank, trial, landmarks)))
        if tried == len(known) and not len(misfits):
            return landmarks
        pool = np.union1d(pool, misfits[fixed_sample(len(misfits), _FIRST_POOL)])
    return None


def _misfits(start: int, stop: int, form: Form, landmarks: Landmarks) -> Indices:
    part = form._replace(rows=form.rows[start:stop])
    features = landmarks.features(part)
    left = (entries.lengths(part) > 0) - np.einsum("ij,ij->i", features, features)
    return part.rows[np.abs(left) > _LARGEST_NOVELTY_LEFT]
