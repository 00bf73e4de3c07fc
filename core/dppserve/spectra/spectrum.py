"""The one form that every kernel is reduced to: eigenvalues, eigenvectors and sampling tables."""

from dataclasses import dataclass, field, replace

import numpy as np

from dppserve.kernels.conditions import NO_ITEMS
from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import BLOCK_BYTES, allocate, for_blocks
from dppserve.runtime.compiling import compiled, vectorised
from dppserve.runtime.cost import DENSE_SECONDS, Cost, allocated_bytes, announce

# Stands for log ∞. Beside it every ordinary eigenvalue is nothing, yet exp(CERTAIN) is still a float.
CERTAIN = 500.0
ROWS_PER_ENTRY = 8

_TIE = 1e-10
_WIDEST_TIE = 1e-8


@dataclass(frozen=True)
class Spectrum:
    """L = U diag(exp(log_values)) Uᵀ, with U (n, r) orthonormal and `log_values` (r,) falling. Immutable.

    U is `vectors`, or after conditioning `vectors @ rotation` with the rows `removed` set to zero.
    `cumulative[j, b]` is the sum of vectors[i, j]² over the first ROWS_PER_ENTRY (b + 1) rows.
    `uncertainty[m - 1]` estimates the error that rounding leaves in the probabilities of samples of m items.
    The first `n_certain` eigenvalues are infinite: their eigenvectors are in every sample.
    """

    vectors: Floats
    log_values: Floats
    cumulative: Floats
    uncertainty: Floats
    n_certain: int = 0
    notes: tuple[str, ...] = ()
    rotation: Floats | None = None
    removed: Indices = field(default_factory=lambda: NO_ITEMS)

    @classmethod
    def of_eigenvectors(cls, vectors: Floats, log_values: Floats, uncertainty: Floats | None = None) -> "Spectrum":
        """From orthonormal `vectors` (n, r), which it takes over, and their log eigenvalues, in O(n r).

        +inf marks an eigenvector that is always chosen, and -inf one that never is.
        """
        log_values = np.asarray(log_values, np.float64)
        order = np.argsort(-log_values, kind="stable")[: np.count_nonzero(log_values > -np.inf)]
        if len(order) < len(log_values) or (order[1:] < order[:-1]).any():
            vectors, log_values = vectors[:, order], log_values[order]
        vectors = np.require(vectors, np.float64, ["C", "W"])
        certain = np.isposinf(log_values)
        log_values = np.where(certain, CERTAIN, log_values)
        make_ties_canonical(vectors, log_values)
        uncertainty = np.zeros(len(order)) if uncertainty is None else uncertainty
        return cls(frozen(vectors), frozen(log_values), _tables(vectors), frozen(uncertainty), int(certain.sum()))

    @classmethod
    def projection(cls, vectors: Floats) -> "Spectrum":
        """The projection DPP with marginal kernel U Uᵀ, for orthonormal `vectors` U (n, m)."""
        return cls.of_eigenvectors(np.array(vectors, np.float64), np.full(vectors.shape[1], np.inf))

    @property
    def n_items(self) -> int:
        """n."""
        return len(self.vectors)

    @property
    def rank(self) -> int:
        """r."""
        return len(self.log_values)

    def rows(self, items: Indices) -> Floats:
        """U[items], as a new array."""
        if self.rotation is None:
            return self.vectors[items]
        return (self.vectors[items] @ self.rotation) * ~np.isin(items, self.removed)[:, None]

    def diagonal(self, weights: Floats) -> Floats:
        """The diagonal of U diag(weights) Uᵀ, shape (n,)."""
        (n_items, width), is_turned = self.vectors.shape, self.rotation is not None
        each = 1e-8 + width * (1.3e-9 + is_turned * DENSE_SECONDS * self.rank / 2)
        announce("Summing the probabilities", Cost(n_items * each, 8 * n_items + is_turned * BLOCK_BYTES))
        result = allocate((n_items,))
        for_blocks("probabilities", _diagonal_block, n_items, 8 * width, self.vectors, self.rotation, weights, result)
        result[self.removed] = 0.0
        return result

    def materialised(self) -> "Spectrum":
        """The same spectrum with its `rotation` multiplied out and tables of its own, in O(n r²)."""
        if self.rotation is None:
            return self
        numbers = self.n_items * self.rank
        announce("Conditioning", Cost(numbers * (5e-9 + DENSE_SECONDS * self.rank / 2), allocated_bytes(9 * numbers)))
        vectors = allocate((self.n_items, self.rank))
        for_blocks("conditioning", _rotate_block, self.n_items, 8 * self.rank, self.vectors, self.rotation, vectors)
        vectors[self.removed] = 0.0
        return replace(self, vectors=frozen(vectors), cumulative=_tables(vectors), rotation=None, removed=NO_ITEMS)


def make_ties_canonical(vectors: Floats, log_values: Floats) -> None:
    """Turn the columns of each tied eigenvalue, in place, to the one basis that a fixed random matrix picks.

    LAPACK's choice of basis changes with the machine and its threads; with this one, seeds repeat everywhere.
    """
    tied = np.flatnonzero(log_values[:-1] - log_values[1:] <= _TIE)
    for run in np.split(tied, np.flatnonzero(np.diff(tied) > 1) + 1) if len(tied) else ():
        first, end = run[0], run[-1] + 2
        while first < end:
            stop = first + np.count_nonzero(log_values[first:end] >= log_values[first] - _WIDEST_TIE)
            _turn_canonical(vectors[:, first:stop])
            first = stop


def _turn_canonical(columns: Floats) -> None:
    rng, width = np.random.default_rng(0), columns.shape[1]
    step = max(1, BLOCK_BYTES // (8 * width))
    blocks = [columns[start : start + step] for start in range(0, len(columns), step)]
    turn, _ = np.linalg.qr(sum(block.T @ (rng.random(block.shape) - 0.5) for block in blocks))
    for block in blocks:
        block[:] = block @ turn


def _tables(vectors: Floats) -> Floats:
    n_items, rank = vectors.shape
    cumulative = allocate((rank, -(-n_items // ROWS_PER_ENTRY)))
    for_blocks("tables", _table_block, n_items, 8 * rank, frozen(vectors), cumulative, multiple=ROWS_PER_ENTRY)
    _accumulate(np.asarray(cumulative))
    return frozen(cumulative)


def _table_block(start: int, stop: int, vectors: Floats, cumulative: Floats) -> None:
    sums = _sum_squares(vectors[start:stop])
    cumulative[:, start // ROWS_PER_ENTRY :][:, : len(sums)] = sums.T


@compiled
def _sum_squares(block: Floats) -> Floats:
    sums = np.zeros((-(-len(block) // ROWS_PER_ENTRY), block.shape[1]))
    for i in range(len(block)):
        row, total = block[i], sums[i // ROWS_PER_ENTRY]
        for j in range(len(row)):
            total[j] += row[j] * row[j]
    return sums


@compiled
def _accumulate(tables: Floats) -> None:
    """Running sums along each row, in place. `np.cumsum` would hold the GIL throughout."""
    for table in tables:
        total = 0.0
        for entry in range(len(table)):
            total += table[entry]
            table[entry] = total


def _diagonal_block(
    start: int, stop: int, vectors: Floats, rotation: Floats | None, weights: Floats, result: Floats
) -> None:
    block = vectors[start:stop] if rotation is None else vectors[start:stop] @ rotation
    result[start:stop] = _weighted_squares(frozen(block), frozen(weights))


@vectorised
def _weighted_squares(block: Floats, weights: Floats) -> Floats:
    sums = np.empty(len(block))
    for i in range(len(block)):
        total = 0.0
        for j in range(len(weights)):
            total += block[i, j] * block[i, j] * weights[j]
        sums[i] = total
    return sums


def _rotate_block(start: int, stop: int, vectors: Floats, rotation: Floats, result: Floats) -> None:
    np.matmul(vectors[start:stop], rotation, out=result[start:stop])
