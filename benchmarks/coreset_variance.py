"""The variance of the k-means cost under each coreset method."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from sklearn.cluster import KMeans

from benchmarks.coreset_cases import SIZE, fourier_sampler, point_sets, random_centres, squared_distances, variance
from benchmarks.harness import Table, verdict
from dppserve.coresets import Coreset, CoresetProblem, CoresetSampler
from dppserve.errors import RankError

TARGETS = {"World cities": 20, "Letter": 2, "Banking77": 2}
BANDWIDTHS = {"World cities": (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4), "Letter": (1 / 8, 1 / 4, 1 / 2, 1, 2)}


def fitted_centres(points: np.ndarray, clusters: int) -> np.ndarray:
    samples = points[np.random.default_rng(5).integers(len(points), size=(12, 500))]
    return np.array([KMeans(clusters, random_state=0).fit(sample).cluster_centers_ for sample in samples])


def gains(points: np.ndarray, clusters: int, fourier: list[list[Coreset]]) -> list[object]:
    """Our error, and our gain on each other method."""
    problem = CoresetProblem.of(points, clusters=clusters)
    ours, independent, uniform = (
        CoresetSampler(problem, method=method).sample(SIZE, 2000, rng=0)
        for method in ("projection", "iid_sensitivity", "iid_uniform")
    )
    costs = squared_distances(points, random_centres(points, clusters))
    fitted = squared_distances(points, fitted_centres(points, clusters))
    own = variance(ours, costs)
    return [
        f"{np.sqrt(own):.2%}",
        variance(independent, costs) / own,
        variance(independent, fitted) / variance(ours, fitted),
        variance(uniform, costs) / own,
        min((variance(coresets, costs) / own for coresets in fourier), default=""),
    ]


def run(data: Path) -> Iterator[Table]:
    rows = []
    for name, points in point_sets(data).items():
        fourier = []
        for share in BANDWIDTHS.get(name, ()):
            with suppress(RankError):
                fourier.append(fourier_sampler(points, share).sample(SIZE, 300, rng=0))
        for clusters in (1, 10):
            found = gains(points, clusters, fourier)
            title = f"{name}, {len(points):,} x {points.shape[1]}"
            rows.append([title, clusters, *found, verdict(found[1], TARGETS.get(name, 2))])
    yield Table(
        "Coresets: variance of the k-means cost",
        f"2,000 coresets of {SIZE} items a method (`m_dpp`: 300, at its best bandwidth). *Error* is the default "
        "method's root mean square error in the cost, at random centres. A *gain* is another method's variance over "
        "the default's. *Fitted* is the gain at centres that scikit-learn fitted. The default was tuned on all the "
        "sets but the bunny.",
        [
            "Data",
            "Clusters",
            "Error",
            "Gain on `iid_sensitivity`",
            "Fitted",
            "On `iid_uniform`",
            "On `m_dpp`",
            "Target",
        ],
        rows,
    )
