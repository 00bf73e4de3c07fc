"""det(I + zG) and xᵀ(I + zG)⁻¹x at many complex z, for a positive semi-definite G (r, r).

Householder reflections turn G into a tridiagonal T, for which each z costs O(r). They find the large eigenvalues
first, so they may stop early. The block E that is left touches T in one entry, and enters through the power series of
log det(I + zE) and of (I + zE)⁻¹, which are exact below z⁵.
"""

import numpy as np

from dppserve.linalg.cholesky import call_fortran
from dppserve.runtime.arrays import Floats
from dppserve.runtime.compiling import compiled, vectorised

# The first power of z that the series leave out.
ORDER = 5


class Reduction:
    """Qᵀ G Q, tridiagonal in its first `steps` rows. It takes over `gram`, reads its upper triangle and keeps Q there.

    Until `finish` or `expand` is called, `log_dets` is rough: it takes in only the trace of E.
    """

    def __init__(self, gram: Floats) -> None:
        self._packed, self.width, self.steps = gram, len(gram), 0
        self._diagonal, self._beside, self._scalars = np.zeros((3, len(gram)))
        self._rest: Floats | None = None

    def advance(self, count: int) -> float:
        """Reduce `count` more rows, in O(r²) each. Returns a guess at the largest eigenvalue of E."""
        start, end, width = self.steps, self.steps + count, self.width
        block, update = self._packed[start:, start:], np.empty((count, width - start))
        results = self._beside[start:], self._scalars[start:], update, len(block)
        call_fortran("lapack", "dlatrd", b"L", len(block), count, block, width, *results)
        factors = -np.ones(1), block[:, count:], width, update[:, count:], len(block), np.ones(1)
        call_fortran("blas", "dsyr2k", b"L", b"N", width - end, count, *factors, block[count:, count:], width)
        self._diagonal[start:end], self.steps, self._rest = block.diagonal()[:count], end, None
        return float(abs(self._packed[end, end]) + abs(self._beside[end - 1]))

    def finish(self) -> None:
        """Reduce all the other rows, in O(r³)."""
        start, work = self.steps, np.empty(16 * self.width)
        results = self._diagonal[start:], self._beside[start:], self._scalars[start:], work, len(work), 0
        call_fortran("lapack", "dsytrd", b"L", self.width - start, self._packed[start:, start:], self.width, *results)
        self.steps, self._rest = self.width, None

    def expand(self) -> float:
        """Take E in by its series, for one matrix product. Returns (tr E⁴)^¼, which no eigenvalue of E exceeds.

        E² is in single precision. It serves only the terms in z³ and z⁴, which are small wherever the series hold.
        """
        rest = self._rest = _mirrored(self._packed, self.steps)
        norm = self._norm = np.linalg.norm(rest) + 1e-300
        unit = np.multiply(rest, 1 / norm, out=np.empty(rest.shape, np.float32))
        square = self._unit_square = unit @ unit.T
        cubes, fourths = (np.vecdot(square, other).sum(dtype=np.float64) for other in (unit, square))
        self._log_det_terms = np.array([0, rest.trace(), -(norm**2) / 2, cubes * norm**3 / 3, -fourths * norm**4 / 4])
        self._first = np.array([np.eye(1, len(rest)), -rest[:1], square[:1] * norm**2])
        self._own = _moments(self._first, self._first)
        return float(fourths**0.25 * norm)

    def log_dets(self, points: np.ndarray) -> np.ndarray:
        """log det(I + zG) for each of the `points` z."""
        log_dets, _, coupling, _ = _solve(self._diagonal, self._beside, points, np.empty((self.steps, 0)))
        if self._rest is None:
            return log_dets + points * self._packed.diagonal()[self.steps :].sum()
        powers = points[:, None] ** np.arange(ORDER)
        return log_dets + powers @ self._log_det_terms + np.log(1 - coupling * (powers @ self._own[:, 0]))

    def forms(self, points: np.ndarray, rows: Floats) -> np.ndarray:
        """xᵀ(I + zG)⁻¹x, shape (points, rows), for `rows` x of length up to 1. It overwrites them."""
        width, work = self.width, np.empty(len(rows) + 1)
        turn = self._packed, width, self._scalars, rows, width, work, len(work), 0
        call_fortran("lapack", "dormtr", b"L", b"L", b"T", width, len(rows), *turn)
        _, forms, coupling, carried = _solve(self._diagonal, self._beside, points, rows[:, : self.steps].T.copy())
        if self._rest is None:
            return forms
        powers, rows = points[:, None] ** np.arange(ORDER), rows[:, self.steps :]
        others = np.array([rows, -rows @ self._rest, rows.astype(np.float32) @ self._unit_square * self._norm**2])
        own, mixed, plain = (
            powers @ terms for terms in (self._own, _moments(self._first, others), _moments(others, others))
        )
        # Elimination took `coupling` from the first entry of I + zE, and `carried` from that of x.
        along, coupling = mixed - carried * own, coupling[:, None]
        return forms + plain - carried * (mixed + along) + coupling * along**2 / (1 - coupling * own)


def _moments(left: Floats, right: Floats) -> Floats:
    """The coefficients (ORDER, rows) of xᵀ(I + zE)⁻¹y, from x, -Ex and E²x and the same for y."""
    return np.asarray(np.vecdot(left[[0, 0, 1, 1, 2]], right[[0, 1, 1, 2, 2]]))


@compiled
def _mirrored(matrix: Floats, start: int) -> Floats:
    """The symmetric matrix whose upper triangle is that of matrix[start:, start:]."""
    result = np.empty((len(matrix) - start, len(matrix) - start))
    for i in range(len(result)):
        for j in range(i):
            result[i, j] = matrix[start + j, start + i]
        source, row = matrix[start + i, start + i :], result[i, i:]
        for j in range(len(row)):
            row[j] = source[j]
    return result


@vectorised
def _solve(diagonal: Floats, beside: Floats, points: np.ndarray, columns: Floats) -> tuple[np.ndarray, ...]:
    """Eliminate as many rows of I + zT as the `columns` x have, for each of the `points` z.

    Returns their log determinant and xᵀ(I + zT)⁻¹x; then what they take from the next row's diagonal, and from its x.
    """
    steps, count = columns.shape
    log_dets, taken = np.zeros(len(points), np.complex128), np.zeros(len(points), np.complex128)
    forms, carried = np.zeros((len(points), count), np.complex128), np.zeros((len(points), count), np.complex128)
    for p in range(len(points)):
        z, product = points[p], 1 + 0j
        for j in range(steps):
            pivot = 1 + z * diagonal[j] - taken[p]
            inverse = pivot.conjugate() * (1 / (pivot.real**2 + pivot.imag**2))
            multiplier = z * beside[j] * inverse
            taken[p] = multiplier * z * beside[j]
            product *= pivot
            if j % 8 == 7 or j == steps - 1:
                log_dets[p] += np.log(product)
                product = 1 + 0j
            for c in range(count):
                solved = columns[j, c] - carried[p, c]
                forms[p, c] += solved * solved * inverse
                carried[p, c] = multiplier * solved
    return log_dets, forms, taken, carried
