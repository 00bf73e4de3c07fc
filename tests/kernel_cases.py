"""Small kernels with known laws, for the samplers that need no decomposition. Laws never come from dppserve."""

from itertools import combinations

import mpmath
import numpy as np

from dppserve.kernels import Kernel, Similarity
from dppserve.samplers.route import Pool
from tests.laws import normalised


def gaussian_matrix(points, bandwidth):
    return np.exp(-np.square(points[:, None] - points).sum(axis=2) / (2 * bandwidth**2))


def gaussian(points, bandwidth):
    return Similarity.of_features(points, Kernel("gaussian", bandwidth))


def pool_of(similarity, log_quality=None, include=(), exclude=()):
    if len(exclude):
        log_quality = np.where(
            np.isin(np.arange(similarity.n_items), exclude), -np.inf, 0 if log_quality is None else log_quality
        )
    return Pool.of(similarity, log_quality, np.array(sorted(include), np.int64))


def small_case(n_items=7, bandwidth=1.0, seed=3):
    """A Gaussian similarity on points in the plane, uneven log qualities, and their L."""
    rng = np.random.default_rng(seed)
    points, log_quality = rng.normal(size=(n_items, 2)), 0.5 * rng.normal(size=n_items)
    matrix = gaussian_matrix(points, bandwidth) * np.exp(log_quality[:, None] + log_quality)
    return gaussian(points, bandwidth), log_quality, matrix


def graded_case():
    """Points and log qualities over thousands of orders of magnitude. Items 0 and 1 are the same point."""
    points = np.random.default_rng(5).normal(size=(9, 2))
    points[1] = points[0]
    return points, np.array([4000.0, 4000.4, 1500.0, 0.3, -0.4, 0.0, 0.6, -0.8, -3000.0])


def graded_law(points, log_quality, size=None):
    """The law for a bandwidth of 1, with weights that cannot overflow. Repeated points exclude each other."""
    matrix, weights = gaussian_matrix(points, 1.0), {}
    for count in range(len(points) + 1) if size is None else [size]:
        for subset in combinations(range(len(points)), count):
            rows = list(subset)
            if len({tuple(point) for point in points[rows]}) == count:
                weights[subset] = mpmath.exp(2 * log_quality[rows].sum()) * np.linalg.det(matrix[np.ix_(rows, rows)])
    return {subset: float(probability) for subset, probability in normalised(weights).items()}


def inclusion_probabilities(matrix, size=None):
    """P(i in X) under the DPP or m-DPP of a dense, well-scaled L."""
    values, vectors = np.linalg.eigh(matrix)
    values = np.maximum(values, 0)
    if size is None:
        return vectors**2 @ (values / (1 + values))
    values /= values[-size]
    others = np.zeros((len(values), size))  # row j: e_0 ... e_{size-1} of every eigenvalue but the j-th
    others[:, 0] = 1
    for j, value in enumerate(values):
        others[:, 1:] += np.where(np.arange(len(values)) == j, 0, value)[:, None] * others[:, :-1]
    shares = values * others[:, -1]
    return vectors**2 @ shares * size / shares.sum()


def largest_deviation(samples, probabilities, groups):
    """The largest error, in standard deviations of independent items, of the samples' mean count in a group."""
    counts = np.bincount(groups[np.concatenate(samples)], minlength=groups.max() + 1)
    expected = np.bincount(groups, probabilities) * len(samples)
    variance = np.bincount(groups, probabilities * (1 - probabilities)) * len(samples)
    return np.max(np.abs(counts - expected) / np.sqrt(np.maximum(variance, 1.0)))
