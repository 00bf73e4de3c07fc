"""Laws in long arithmetic, for more items than can be enumerated. Nothing here uses dppserve."""

from decimal import Decimal, localcontext
from itertools import combinations

import numpy as np


def _kernel(points, kind, bandwidth):
    """The matrix S, as Decimals."""
    exact = np.frompyfunc(Decimal, 1, 1)(np.asarray(points, float))
    matrix = np.full((len(exact), len(exact)), Decimal(1))
    for i, j in combinations(range(len(exact)), 2):
        if kind == "cosine":
            entry = exact[i] @ exact[j] / (exact[i] @ exact[i] * (exact[j] @ exact[j])).sqrt()
        else:
            gaps = (exact[i] - exact[j]) / Decimal(bandwidth)
            if kind == "gaussian":
                entry = (-(gaps @ gaps) / 2).exp()
            elif kind == "laplacian":
                entry = (-np.abs(gaps).sum()).exp()
            else:
                reach = ((3 if kind == "matern32" else 5) * (gaps @ gaps)).sqrt()
                entry = (1 + reach + (kind == "matern52") * reach**2 / 3) * (-reach).exp()
        matrix[i, j] = matrix[j, i] = entry
    return matrix


def _eliminated(matrix, count):
    """The determinant of the first `count` rows and columns, and their Schur complement."""
    det = Decimal(1)
    for _ in range(count):
        det *= matrix[0, 0]
        matrix = matrix[1:, 1:] - np.outer(matrix[1:, 0] / matrix[0, 0], matrix[0, 1:])
    return det, matrix


def long_law(points, kind, bandwidth, log_quality, size, include, samples):
    """Each item's inclusion probability, and the log-probability of `samples`. A `size` of None is the DPP.

    For an m-DPP, B_k = e_k I - L B_{k-1} with e_k = tr(L B_{k-1}) / k gives P(i ∈ X) = (L B_{m-1})_ii / e_m.
    """
    free = np.setdiff1d(np.arange(len(points)), include)
    with localcontext(prec=120):
        similarity = _kernel(points[np.concatenate([include, free]).astype(int)], kind, bandwidth)
        weights = np.array([Decimal(float(value)).exp() for value in log_quality[free]])
    with localcontext(prec=60 + round((size or 2) * (30 + np.ptp(log_quality)))):  # B_k cancels this many digits
        matrix = _eliminated(similarity, len(include))[1] * np.outer(weights, weights)
        identity = np.eye(len(free), dtype=int).astype(object)
        if size is None:
            normaliser, inverse = _eliminated(
                np.block([[matrix + identity, identity], [identity, 0 * identity]]), len(free)
            )
            chances = 1 + inverse.diagonal()
        else:
            adjugate = identity
            for k in range(1, size - len(include) + 1):
                product = matrix @ adjugate
                normaliser = product.trace() / k
                adjugate = normaliser * identity - product
            chances = product.diagonal() / normaliser
        probabilities = np.ones(len(points))
        probabilities[free] = chances.astype(float)
        logs = []
        for sample in samples:
            own = np.flatnonzero(np.isin(free, sample))
            det = _eliminated(matrix[np.ix_(own, own)], len(own))[0]
            logs.append(float((det / normaliser).ln()) if det > 0 else -np.inf)
        return probabilities, np.array(logs)
