"""Block Lanczos with thick restarts, run until no eigenvector at or below the cut can be missing.

A Krylov space grown from b random vectors holds min(b, multiplicity) copies of each eigenvalue. So fewer than b copies
are all there are, and b copies call for another run, from new vectors, beside the eigenvectors already found.

It runs on a transform of the Laplacian, whose largest eigenvalues ("gains") belong to the Laplacian's lowest.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from dppserve.graphs.factor import Elimination, Factor
from dppserve.graphs.laplacian import Laplacian, LowPass
from dppserve.runtime.arrays import Floats
from dppserve.runtime.blocks import report
from dppserve.runtime.cost import (
    DENSE_SECONDS,
    EIGH_SECONDS,
    SCALAR_SECONDS,
    SPARSE_SECONDS,
    Budget,
    Cost,
)

# Eigenvalues closer than this share of their size are tied.
TIE = 1e-9
# Rounding may move the eigenvalue at the cut by this share of its size, or of the gap above it.
_ACCURACY = 5e-12
_EPSILON = float(np.finfo(np.float64).eps)
WIDTH = 8
_MAX_WIDTH = 64
# A run that fails its first check seldom converges within this many more steps, and each check is a dense `eigh`.
_USUAL_STEPS = 10
_RESIDUAL = 1e-13
_ROUNDING = 2e-15
# Gains closer than this share of their size count as copies when deciding whether to run again.
_CLUSTER = 1e-6


class UnresolvedError(Exception):
    """Rounding hides the order of the eigenvalues at the cut, which lies near `estimate`."""

    def __init__(self, estimate: float) -> None:
        self.estimate = estimate


class Transform(Protocol):
    """`seconds` is the cost for one signal."""

    seconds: float

    def __call__(self, signals: Floats) -> Floats:
        """The function of the Laplacian, applied to `signals` (n, k)."""

    def eigenvalues(self, gains: Floats, count: int) -> Floats:
        """The Laplacian's eigenvalues for descending `gains`; `UnresolvedError` if a cut after `count` is unsafe."""


def require_resolved(values: Floats, count: int, noise: float) -> None:
    """Raise unless an error of `noise` in the ascending `values` is harmless to a cut after `count` of them."""
    cut = float(values[count - 1])
    gap = float(values[count]) - cut if count < len(values) else np.inf
    if noise > _ACCURACY * max(cut, gap):
        raise UnresolvedError(max(cut, noise))


def count_within_cut(values: Floats, count: int) -> int:
    """How many of the ascending `values` are among the first `count` or tied with the last of those."""
    return max(count, int(np.searchsorted(values, values[count - 1] * (1 + TIE), side="right")))


class Inverse:
    """shift / (λ + shift), by sparse factors. It resolves eigenvalues near the shift, however small they are."""

    def __init__(self, laplacian: Laplacian, elimination: Elimination, shift: float, budget: Budget) -> None:
        fill = len(elimination.rows)
        budget.spend("Factorising this graph's Laplacian", elimination.work * SCALAR_SECONDS, 12 * fill)
        self.seconds = 2 * (fill + 8 * laplacian.n_nodes) * SPARSE_SECONDS
        self._factor, self._shift = Factor(laplacian, elimination, shift), shift

    def __call__(self, signals: Floats) -> Floats:
        return self._factor.smooth(signals)

    def eigenvalues(self, gains: Floats, count: int) -> Floats:
        # The null space has gain 1, and projecting it out twice still leaves about ε² of it.
        noise = _EPSILON * max(float(gains[0]), 100 * _EPSILON)
        gains = np.maximum(gains, noise)
        values = self._shift * (1 / gains - 1)
        cut, above = float(gains[count - 1]), float(gains[count]) if count < len(gains) else 0.0
        if noise > _ACCURACY * max(cut * (1 - cut), cut - above):
            raise UnresolvedError(max(float(values[count - 1]), self._shift * _EPSILON))
        return values


class Polynomial:
    """A low-pass polynomial, for graphs whose factors would be dense. Its error is 1e-16 of the top eigenvalue."""

    def __init__(self, laplacian: Laplacian, size: int) -> None:
        edge = 1.1 * laplacian.bound(size + 1)
        self._filter = LowPass(laplacian, edge, gain=300.0, max_degree=200, dtype=np.float64)
        self._noise = _EPSILON * laplacian.ceiling
        self.seconds = self._filter.degree * laplacian.matrix.nnz * SPARSE_SECONDS

    def __call__(self, signals: Floats) -> Floats:
        return self._filter(signals)

    def eigenvalues(self, gains: Floats, count: int) -> Floats:
        # Unconverged estimates can have gains below 1, where the polynomial has no inverse. A line keeps their order.
        heights = np.cosh(np.arccosh(np.maximum(gains, 1)) / self._filter.degree) + np.minimum(gains - 1, 0)
        values = self._filter.centre - self._filter.radius * heights
        require_resolved(values, count, self._noise)
        return values


def basis_size(count: int, width: int = WIDTH) -> int:
    """How many vectors a run keeps in order to find `count` eigenvectors."""
    return 3 * count + 12 * width


def lanczos_cost(n_nodes: int, count: int) -> Cost:
    """The least seconds and bytes that `count` eigenvectors take, products with the transform aside."""
    size = basis_size(count)
    return Cost(2.0 * n_nodes * size**2 * DENSE_SECONDS, 8.0 * n_nodes * (size + 2 * count + 8 * WIDTH))


def suits_lanczos(n_nodes: int, count: int, width: int = WIDTH) -> bool:
    """Whether so few eigenvectors are wanted that a dense decomposition would cost more."""
    return basis_size(count, width) + count < n_nodes / 2


def block_lanczos(
    laplacian: Laplacian, transform: Transform, count: int, budget: Budget, patience: float = np.inf
) -> tuple[Floats, Floats] | None:
    """The `count` lowest non-zero eigenvalues and all tied with the last, ascending, and their vectors (n, r).

    None if the ties are so many that a dense decomposition is the better way. `UnresolvedError` if rounding hides
    the cut, or after `patience` modelled seconds.
    """
    n, rng = laplacian.n_nodes, np.random.default_rng(0)
    gains: Floats = np.empty(0)
    vectors: Floats = np.empty((0, n))
    room, width, expected = count + WIDTH, WIDTH, count

    def spend(seconds: float) -> None:
        nonlocal patience
        if (patience := patience - seconds) < 0:
            raise UnresolvedError(0.0)
        budget.spend(what, seconds)

    while suits_lanczos(n - laplacian.graph.n_components, expected, width):
        what = f"Finding {count:,} eigenvectors"
        if len(gains):
            what = f"Eigenvalues repeat in this graph, so that about {expected:,} eigenvectors count; finding them"
        least = lanczos_cost(n, expected)
        budget.require(what, min(patience, least.seconds + basis_size(expected) * transform.seconds), least.bytes)
        run = _Run(laplacian, transform, vectors, basis_size(room, width), width, rng)
        new_gains, new_vectors, copies = run.converge(gains, count, room, spend)

        merged = np.concatenate([gains, new_gains])
        order = np.argsort(-merged, kind="stable")
        values = transform.eigenvalues(merged[order], count) if len(new_gains) == room else run.values
        order = order[: count_within_cut(values, count)]
        gains, vectors = merged[order], np.concatenate([vectors, new_vectors])[order]
        saturated = new_gains[width - 1 :] >= new_gains[: max(0, len(new_gains) - width + 1)] * (1 - _CLUSTER)
        if len(new_gains) < room and not saturated.any():
            return values[: len(order)], vectors.T
        missing = max(0, round(copies) - len(new_gains))
        expected, width = len(gains) + missing, int(np.clip(missing + WIDTH, WIDTH, _MAX_WIDTH))
        room = 2 * width
    return None


class _Run:
    """One Krylov space, orthogonal to the null space and to the rows of `found`. Vectors are rows."""

    def __init__(
        self, laplacian: Laplacian, transform: Transform, found: Floats, size: int, width: int, rng: np.random.Generator
    ) -> None:
        self._laplacian, self._transform, self._found, self._width, self._rng = laplacian, transform, found, width, rng
        self._basis, self._projection = np.empty((size, laplacian.n_nodes)), np.zeros((size, size))
        self._used = 0
        self._start = self._next = self._orthonormal(rng.standard_normal((width, laplacian.n_nodes)), 0.0)[0]
        self.values: Floats = np.empty(0)

    def converge(
        self, known: Floats, count: int, room: int, spend: Callable[[float], None]
    ) -> tuple[Floats, Floats, float]:
        """Up to `room` new gains and vectors within the cut, and an estimate of how many such vectors exist."""
        size, n = self._basis.shape
        width, check_at = self._width, 2 * room
        while True:
            dense_work = 3 * n * (self._used + len(self._found) + 8 * width)
            spend(width * (self._transform.seconds + dense_work * DENSE_SECONDS))
            coupling = self._extend()
            used, full = self._used, self._used + width > size
            if used < check_at and not full:
                report("finding eigenvectors", 0, count)
                continue
            spend(used**3 * EIGH_SECONDS)
            gains, mixes = np.linalg.eigh(self._projection[:used, :used], UPLO="U")
            gains, mixes = gains[::-1], mixes[:, ::-1]
            residuals = np.linalg.norm(coupling @ mixes[-width:], axis=0)

            merged = np.sort(np.concatenate([known, gains]))[::-1]
            self.values = self._transform.eigenvalues(merged, count)
            cut = merged[count_within_cut(self.values, count) - 1]
            wanted = min(int((gains >= cut).sum()), room)
            tolerance = max(_RESIDUAL * cut, _ROUNDING * merged[0])
            converged = int((residuals[:wanted] <= tolerance).sum())
            report("finding eigenvectors", min(converged, count), count)
            # The first vector beyond the cut only has to show that it is beyond.
            if converged == wanted and (
                wanted == room or residuals[wanted] <= tolerance + 1e-4 * (cut - gains[wanted])
            ):
                vectors = mixes[:, :wanted].T.copy() @ self._basis[:used]
                # A random direction has weight multiplicity / dimension in an eigenspace.
                dimension = n - len(self._found) - self._laplacian.graph.n_components
                return gains[:wanted], vectors, float(np.square(vectors @ self._start.T).sum()) * dimension / width
            if full:
                self._restart(gains, mixes[:, : room + (size - room) // 3])
            earliest = 0 if full or used > 2 * room + width else 2 * room + _USUAL_STEPS * width
            check_at = max(self._used + max(2 * width, room // 4), earliest)

    def _extend(self) -> Floats:
        """Add a block to the basis. Returns its coupling (width, width) to the block after it."""
        begin, end = self._used, self._used + self._width
        self._basis[begin:end], self._used = self._next, end
        images = np.ascontiguousarray(self._laplacian.without_null_space(self._transform(self._next.T)).T)
        scale = float(np.linalg.norm(images))
        recent = self._basis[max(0, begin - self._width) : end]
        near = recent @ images.T
        images -= near.T @ recent
        self._next, far = self._orthonormal(images, scale)
        far[end - len(recent) :] += near
        self._projection[:end, begin:end] = far
        return self._next @ images.T

    def _orthonormal(self, block: Floats, scale: float) -> tuple[Floats, Floats]:
        """New orthonormal directions that span what `block` adds, and its coefficients in the basis.

        Where it adds nothing above the rounding of `scale`, random directions stand in.
        """
        basis, coefficients = self._basis[: self._used], []
        while True:
            length = float(np.linalg.norm(block))
            coefficients.append((block @ basis.T).T)
            block = block - coefficients[-1].T @ basis
            if len(self._found):
                block -= (block @ self._found.T) @ self._found
            columns, triangle = np.linalg.qr(self._laplacian.without_null_space(block.T))
            least = np.linalg.svdvals(triangle)[-1]
            if least <= 1e-17 * scale and scale > 0:
                block += self._rng.standard_normal(block.shape) * (1e-16 * scale / np.sqrt(block.shape[1]))
                scale = 0.0
            elif least > 0.005 * length:
                return np.ascontiguousarray(columns.T), coefficients[0]
            else:
                block, scale = columns.T, 1.0

    def _restart(self, gains: Floats, mixes: Floats) -> None:
        """Keep only the Ritz vectors given by the columns of `mixes`."""
        used, kept = mixes.shape
        rotation = mixes.T.copy()
        for begin in range(0, self._basis.shape[1], 4096):
            self._basis[:kept, begin : begin + 4096] = rotation @ self._basis[:used, begin : begin + 4096]
        self._projection[:kept, :kept] = np.diag(gains[:kept])
        self._used = kept
