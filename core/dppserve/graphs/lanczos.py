"""Block Lanczos with thick restarts, run until no eigenvector at or below the cut can be missing.

A Krylov space grown from b random vectors holds min(b, multiplicity) copies of each eigenvalue. So fewer than b copies
are all there are, and b copies call for another run, from new vectors, beside the eigenvectors already found.

It runs on a function of the Laplacian whose largest eigenvalues, its *gains*, belong to the Laplacian's lowest.
Vectors are rows throughout.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.graphs.laplacian import Laplacian
from dppserve.runtime.arrays import Floats, frozen
from dppserve.runtime.blocks import report
from dppserve.runtime.compiling import lean_vectorised
from dppserve.runtime.cost import DENSE_SECONDS, EIGH_SECONDS, Budget, Cost

# Eigenvalues closer than this share of their size are tied.
TIE = 1e-9
# Gains closer than this share of their size count as copies when deciding whether to run again.
_CLUSTER = 1e-6
_RESIDUAL, _ROUNDING = 1e-13, 2e-15
_WIDTH, _MAX_WIDTH = 4, 64


class UnresolvedError(Exception):
    """Rounding hides the order of the eigenvalues at the cut, which lies near `estimate`."""

    def __init__(self, estimate: float) -> None:
        self.estimate = estimate


class Transform(NamedTuple):
    """`apply(signals)` takes `seconds` a signal.

    `eigenvalues(gains, count)` gives the Laplacian's eigenvalues for descending gains, and raises `UnresolvedError` if
    a cut after `count` of them is unsafe.
    """

    apply: Callable[[Floats], Floats]
    eigenvalues: Callable[[Floats, int], Floats]
    seconds: float


def count_within_cut(values: Floats, count: int) -> int:
    """How many of the ascending `values` are among the first `count` or tied with the last of those."""
    return max(count, int(np.searchsorted(values, values[count - 1] * (1 + TIE), side="right")))


def lanczos_cost(n_nodes: int, count: int) -> Cost:
    """The least seconds and bytes that `count` eigenvectors take, products with the transform aside."""
    size = _basis_size(count + _WIDTH)
    return Cost(2.0 * n_nodes * size**2 * DENSE_SECONDS, 8.0 * n_nodes * (size + 2 * count + 64))


def suits_lanczos(n_nodes: int, count: int, width: int = _WIDTH) -> bool:
    """Whether so few eigenvectors are wanted that a dense decomposition would cost more."""
    return _basis_size(count, width) + count < n_nodes / 2


def _basis_size(count: int, width: int = _WIDTH) -> int:
    return 3 * count + 12 * width


def block_lanczos(
    laplacian: Laplacian, transform: Transform, count: int, budget: Budget, patience: float = np.inf
) -> tuple[Floats, Floats] | None:
    """The `count` lowest eigenvalues beyond the null space and all tied with the last, ascending, and their vectors.

    None if the ties are so many that a dense decomposition is the better way. `UnresolvedError` if rounding hides
    the cut, or after `patience` modelled seconds.
    """
    n, n_null, rng = laplacian.n_nodes, laplacian.graph.n_components, np.random.default_rng(0)
    gains: Floats = np.empty(0)
    vectors: Floats = np.empty((0, n))
    what, expected, width, room = f"Finding {count:,} eigenvectors", count, _WIDTH, count + _WIDTH

    def spend(seconds: float) -> None:
        nonlocal patience
        if (patience := patience - seconds) < 0:
            raise UnresolvedError(0.0)
        budget.spend(what, seconds)

    def cut_of(new_gains: Floats) -> tuple[Floats, float]:
        """The eigenvalues for these gains and those found before, and the least gain within the cut."""
        merged = np.sort(np.concatenate([gains, new_gains]))[::-1]
        values = transform.eigenvalues(merged, count)
        return values, merged[count_within_cut(values, count) - 1]

    while suits_lanczos(n - n_null, expected, width):  # Each run finds up to `room` new vectors.
        least = lanczos_cost(n, expected)
        budget.require(what, min(patience, least.seconds + _basis_size(expected) * transform.seconds), least.bytes)
        space = _Krylov(laplacian, transform, vectors, _basis_size(room, width), width, rng)
        check_at = 2 * room + 13 * _WIDTH  # Each check is a dense `eigh`, and few runs converge sooner.
        while True:
            spend(width * (transform.seconds + 3 * n * (space.used + len(vectors) + 8 * width) * DENSE_SECONDS))
            report("finding eigenvectors", min(space.used // 3, count), count)
            if (is_full := space.extend()) or space.used >= check_at:
                spend(space.used**3 * EIGH_SECONDS)
                new_gains, mixes, residuals = space.ritz_pairs()
                values, cut = cut_of(new_gains)
                n_new = min(int((new_gains >= cut).sum()), room)
                tolerance = max(_RESIDUAL * cut, _ROUNDING * max(new_gains[0], gains.max(initial=0.0)))
                # The first vector beyond the cut only has to show that it is beyond.
                is_bounded = n_new == room or residuals[n_new] <= tolerance + 1e-4 * (cut - new_gains[n_new])
                if is_bounded and (residuals[:n_new] <= tolerance).all():
                    break
                if is_full:
                    space.restart(new_gains, mixes[: room + (space.used - room) // 3])
                check_at = space.used + max(2 * width, room // 4)

        n_within = space.multiplicity(mixes[new_gains >= cut])
        new_gains, new_vectors = new_gains[:n_new], space.vectors(mixes[:n_new])
        values = cut_of(new_gains)[0] if n_new == room else values
        gains = np.concatenate([gains, new_gains])
        order = np.argsort(-gains, kind="stable")[: count_within_cut(values, count)]
        gains, vectors = gains[order], np.concatenate([vectors, new_vectors])[order]
        # As many copies of one gain as the block has vectors may not be all that there are.
        saturated = new_gains[width - 1 :] >= new_gains[: max(0, n_new - width + 1)] * (1 - _CLUSTER)
        if n_new < room and not saturated.any():
            return values[: len(order)], vectors
        missing = max(0, n_within - n_new)
        expected, width = len(gains) + missing, min(missing + _WIDTH, _MAX_WIDTH)
        what = f"Eigenvalues repeat in this graph, so that about {expected:,} eigenvectors count; finding them"
        room = 2 * width
    return None


class _Krylov:
    """Up to `size` vectors, grown from `width` random ones, orthogonal to the null space and to those `found`."""

    def __init__(
        self, laplacian: Laplacian, transform: Transform, found: Floats, size: int, width: int, rng: np.random.Generator
    ) -> None:
        n, graph = laplacian.n_nodes, laplacian.graph
        self._apply, self._width, self._rng, self._n_found, self.used = transform.apply, width, rng, len(found), 0
        self._null = frozen(graph.labels), laplacian.null_entries, np.empty(graph.n_components)
        self._rows, self._projection = np.empty((len(found) + size + width, n)), np.zeros((size + width, size))
        self._rows[: len(found)], self._basis = found, self._rows[len(found) :]
        self._append(rng.standard_normal((width, n)), 0.0)
        self._start, self._dimension = self._basis[:width].copy(), n - graph.n_components - len(found)

    def extend(self) -> bool:
        """Take in the block that follows the `used` vectors, and find the next. True if the space is then full."""
        begin, end, width = self.used, self.used + self._width, self._width
        images, self.used, near = self._apply(self._basis[begin:end]), end, slice(max(0, begin - width), end)
        # Nearly all of the images lie in the last two blocks. With that part gone, one pass over the rest is enough.
        length, recent = math.sqrt(np.vdot(images, images)), images @ self._basis[near].T
        images -= recent @ self._basis[near]
        self._projection[:end, begin:end] = self._append(images, 1e-17 * length).T
        self._projection[near, begin:end] += recent.T
        self._projection[end : end + width, begin:end] = self._basis[end : end + width] @ images.T
        return end + width > self._projection.shape[1]

    def ritz_pairs(self) -> tuple[Floats, Floats, Floats]:
        """The estimated gains, descending; their vectors as mixes of the basis; and their residuals."""
        used, width = self.used, self._width
        gains, mixes = np.linalg.eigh(self._projection[:used, :used], UPLO="U")
        residuals = np.linalg.norm(self._projection[used : used + width, used - width : used] @ mixes[-width:], axis=0)
        return gains[::-1], mixes.T[::-1].copy(), residuals[::-1]

    def vectors(self, mixes: Floats) -> Floats:
        return mixes @ self._basis[: self.used]

    def multiplicity(self, mixes: Floats) -> int:
        """About how many eigenvectors share the gains of `mixes`: a random direction has equal weight on each."""
        weight = np.square(mixes @ (self._basis[: self.used] @ self._start.T)).sum() / self._width
        return round(weight * self._dimension)

    def restart(self, gains: Floats, mixes: Floats) -> None:
        """Keep only the vectors that `mixes` give, and the block that was to follow."""
        (kept, used), basis = mixes.shape, self._basis
        for begin in range(0, basis.shape[1], 4096):
            basis[:kept, begin : begin + 4096] = mixes @ basis[:used, begin : begin + 4096]
        basis[kept : kept + self._width] = basis[used : used + self._width]
        self._projection[:kept, :kept], self.used = np.diag(gains[:kept]), kept

    def _append(self, block: Floats, noise: float) -> Floats:
        """Write orthonormal rows for what `block` adds after the `used` ones, and return its coefficients in those.

        A random direction stands in for a row that adds no more than `noise`.
        """
        earlier, new = self._rows[: self._n_found + self.used], self._basis[self.used : self.used + self._width]
        coefficients = shares = block @ earlier.T
        while True:
            # If so much has cancelled that the rounding errors show, another pass removes them.
            if _orthonormalise(block, shares @ earlier, self._null, noise, new) > 1e-2:
                return coefficients[:, self._n_found :]
            for row in np.flatnonzero(~new.any(axis=1)):
                new[row] = self._rng.standard_normal(new.shape[1])
            block, shares, noise = new.copy(), new @ earlier.T, 1e-17


@lean_vectorised
def _orthonormalise(
    block: Floats, known: Floats, null: tuple[NDArray[np.int32], Floats, Floats], noise: float, rows: Floats
) -> float:
    """Gram-Schmidt on `block` - `known`, less the null space, into `rows`. A row that adds only `noise` becomes 0.

    Returns the least share of its length that a row of `block` has kept.
    """
    (labels, entries, sums), least = null, 1.0
    for i in range(len(rows)):
        before = product = 0.0
        for label in range(len(sums)):
            sums[label] = 0.0
        for k in range(rows.shape[1]):
            sums[np.uint32(labels[k])] += entries[k] * (block[i, k] - known[i, k])
        for k in range(rows.shape[1]):
            rows[i, k] = block[i, k] - known[i, k] - entries[k] * sums[np.uint32(labels[k])]
            before += block[i, k] * block[i, k]
        for j in range(i + 1):  # The last product is the row's own squared length.
            product = 0.0
            for k in range(rows.shape[1]):
                product += rows[i, k] * rows[j, k]
            for k in range(rows.shape[1] if j < i else 0):
                rows[i, k] -= product * rows[j, k]
        scale = 1 / math.sqrt(product) if product > noise * noise else 0.0
        for k in range(rows.shape[1]):
            rows[i, k] *= scale
        least = min(least, math.sqrt(product / before) if scale else 0.0)
    return least
