"""Determinants of many principal submatrices at once. A logarithm is -inf if its items are dependent to rounding."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dppserve.errors import InvalidInputError
from dppserve.kernels import Similarity, entries
from dppserve.kernels.entries import GAUSSIAN, LAPLACIAN, Form, numbers_read
from dppserve.kernels.stepwise import StepwiseFactor, append_row
from dppserve.linalg.cholesky import NUMERICAL_ZERO, determinants, factorise, pivoted_triangle
from dppserve.runtime.arrays import Floats, Indices, as_indices, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import vectorised
from dppserve.runtime.cost import Cost, announce
from dppserve.spectra.spectrum import CERTAIN, Spectrum
from dppserve.spectra.tall import Factor, explicit_form, explicit_width

# Below this novelty a Cholesky factorisation in floats has lost half its digits.
_SQUARING_REACH = 1e-7
# Larger sets are quicker one at a time, by LAPACK; and so are those well past the size that suits a matrix product.
_SMALL_SET, _SMALL_COMPLEX_SET = 120, 12
_SETS_AT_ONCE = 1000


class Sets(NamedTuple):
    """`n_sets` sets end to end: set k holds the distinct `items` whose entry of the rising `owners` is k."""

    items: Indices
    owners: Indices
    n_sets: int

    @classmethod
    def of(cls, subsets: "Subsets", n_items: int) -> "Sets":
        """Check the subsets, and count each of their items once."""
        if isinstance(subsets, Sets):
            return subsets
        sizes: int | list[int]
        if isinstance(subsets, np.ndarray) and subsets.ndim == 2:
            items, sizes = subsets.ravel(), subsets.shape[1]
        else:
            arrays = list(map(np.asarray, subsets))
            if any(array.ndim != 1 or (array.size and array.dtype.kind not in "iu") for array in arrays):
                raise InvalidInputError("Each of subsets must be a flat list of whole numbers.")
            items, sizes = np.concatenate([*arrays, []], dtype=np.int64, casting="unsafe"), list(map(len, arrays))
        keys = np.arange(len(subsets)).repeat(sizes) * n_items + as_indices(items, "subsets", n_items)
        keys.sort()
        owners, items = np.divmod(np.concatenate([keys[:1], keys[1:][keys[1:] > keys[:-1]]]), n_items)
        return cls(items, owners, len(subsets))

    def sums(self, values: Floats | NDArray[np.bool_] | None = None) -> NDArray[Any]:
        """Each set's total of `values`, of which each item has one; by default, its size."""
        return np.bincount(self.owners, values, self.n_sets)

    def only(self, kept: NDArray[np.bool_]) -> "Sets":
        """The sets that are `kept`."""
        own = kept[self.owners]
        return Sets(self.items[own], kept.cumsum()[self.owners[own]] - 1, int(np.count_nonzero(kept)))

    def joined(self, others: Indices) -> "Sets":
        """Each set, after some `others`."""
        owners = np.append(np.arange(self.n_sets).repeat(len(others)), self.owners)
        order = owners.argsort(kind="stable")
        return Sets(np.append(np.tile(others, self.n_sets), self.items)[order], owners[order], self.n_sets)

    def at(self, number: int) -> Indices:
        """The items of one set."""
        return self.items[self.owners.searchsorted(number) : self.owners.searchsorted(number + 1)]

    def stacks(self) -> Iterator[tuple[Indices, Indices]]:
        """For each size m above 0, the numbers (k,) of the sets that have it, and their items (k, m)."""
        sizes = self.sums()
        for size in set(sizes.tolist()) - {0}:
            yield np.flatnonzero(sizes == size), self.items[sizes[self.owners] == size].reshape(-1, size)


Subsets = Sequence[ArrayLike] | Indices | Sets


def log_dets(similarity: Similarity, sets: Sets) -> Floats:
    """log det S among each set, in O(m² (d + m)) for m items."""
    form, sizes, width = similarity.form, sets.sums(), numbers_read(similarity.form)
    largest = int(sizes.max(initial=0))
    seconds = 1e-6 * len(sizes) + float(sizes @ sizes) * (1e-8 + 1e-10 * (largest + width))
    announce("Taking the determinants", Cost(seconds, 8 * largest * (3 * largest + width) + 48 * len(sets.items)))
    result, are_large = np.empty(len(sizes)), (sizes > _SMALL_SET) | entries.suits_product(form, sizes**2 // 4)
    for start in range(0, len(sizes), _SETS_AT_ONCE):
        report("probabilities", start, len(sizes))
        some, items = slice(start, start + _SETS_AT_ONCE), frozen(sets.items[sets.owners.searchsorted(start) :])
        result[some] = _small_log_dets(form, items, sizes[some], are_large[some])
    for number in np.isnan(result).nonzero()[0].tolist():
        report("probabilities", number, len(sizes))
        items, size = sets.at(number), sizes[number]
        matrix = similarity.correlations(items, items)
        if factorise(matrix) and matrix.diagonal().min() ** 2 > _SQUARING_REACH:
            log_scale = similarity.take(items).log_diagonal().sum() if form.kind in entries.SCALED_KINDS else 0.0
            result[number] = 2 * np.log(matrix.diagonal()).sum() + log_scale
        else:
            seconds = 2e-4 + size**2 * (2e-7 + 2e-9 * size + 1e-8 * width)
            announce("Taking the determinants again", Cost(seconds, 32 * size * (size + width)))
            result[number] = _delicate_log_det(similarity.take(items))
    return result


@vectorised
def _small_log_dets(form: Form, items: Indices, sizes: Indices, are_large: np.ndarray) -> Floats:
    """For sets of these `sizes`, whose `items` lie end to end. NaN for one that is large or nearly dependent."""
    result, lengths, lower = np.empty(len(sizes)), np.empty(_SMALL_SET), np.empty((_SMALL_SET, _SMALL_SET))
    for number, size in enumerate(sizes):
        total = np.nan if are_large[number] else 0.0
        for k in range(0 if are_large[number] else size):
            novelty = append_row(form, items, lengths, lower, k, 0, _SQUARING_REACH)
            total += math.log(novelty) + entries.log_diagonal(form, lengths[k]) if novelty else np.nan
        result[number], items = total, items[size:]
    return result


def _delicate_log_det(part: Similarity) -> float:
    """With pivoting; and in 32 digits or from the explicit features, if the kernel has either."""
    if GAUSSIAN <= part.form.kind <= LAPLACIAN:
        long = StepwiseFactor(part, long=True)
        long.fill(np.zeros(part.n_items), part.n_items)
        roots = long.columns[:, long.pivots].diagonal()
    elif explicit_width(part.form) * part.n_items < 1e7:
        known = part.take(np.flatnonzero(part.form.rows >= 0))
        log_pivots = Factor(explicit_form(known.form), None, part.floor).eliminated()[1]
        return 2 * float(log_pivots.sum()) if len(log_pivots) == known.n_items else -math.inf
    else:
        everything = np.arange(part.n_items)
        roots = pivoted_triangle(part.correlations(everything, everything), NUMERICAL_ZERO)[0].diagonal()
    return float(2 * np.log(roots).sum() + part.log_diagonal().sum()) if len(roots) == part.n_items else -math.inf


def log_dets_of_spectrum(spectrum: Spectrum, sets: Sets, *, whole_samples: bool) -> Floats:
    """log det L among each set, in O(r m²), less any missing item. Whole samples use up the infinite eigenvalues."""
    result, n_certain = np.full(sets.n_sets, -np.inf), spectrum.n_certain
    each = 6e-8 + 1e-9 * sets.sums().max(initial=0)
    announce("Taking the determinants", Cost(2e-4 * sets.n_sets + len(sets.items) * spectrum.rank * each))
    for number in range(sets.n_sets):
        report("probabilities", number, sets.n_sets)
        items = sets.at(number)
        rows = spectrum.rows(items[items >= 0])
        if not (sizes := np.abs(rows).max(axis=1, initial=0.0)).all():
            continue
        rows /= sizes[:, None]
        rows[:, :n_certain][np.abs(rows[:, :n_certain]) < 1e-12] = 0.0
        multipliers, log_pivots, _ = Factor.of_rows(rows.T, frozen(spectrum.log_values / 2), 1e-22).eliminated()
        if len(log_pivots) == len(rows) and np.count_nonzero(log_pivots > CERTAIN / 5) >= n_certain * whole_samples:
            factorise(gram := multipliers.T @ multipliers)
            result[number] = 2 * (log_pivots + np.log(sizes) + np.log(gram.diagonal())).sum()
    return result


def weighted_determinants(rows: Floats, eigenvalues: np.ndarray) -> np.ndarray:
    """det (R diag(k) Rᵀ), shape (s, z), for each R = `rows[:, i]` of (m, s, r) and each k in `eigenvalues` (z, r).

    The entries of one k lie in a sector of the complex plane, so elimination needs no pivoting. It may give NaN for 0.
    """
    if len(rows) > _SMALL_COMPLEX_SET:
        rows = rows.swapaxes(0, 1)
        kernels = ((rows * k.real) @ rows.mT + 1j * ((rows * k.imag) @ rows.mT) for k in eigenvalues)
        return np.column_stack([determinants(kernel) for kernel in kernels])
    parts = np.ascontiguousarray(eigenvalues.T).view(np.float64)
    upper = [((row * rows[a:]) @ parts).view(eigenvalues.dtype) for a, row in enumerate(rows)]
    for a, row in enumerate(upper[:-1]):
        inverse = np.reciprocal(row[0])
        for b in range(1, len(row)):
            upper[a + b] -= (row[b] * inverse) * row[b:]
    return np.asarray(math.prod(row[0] for row in upper))
