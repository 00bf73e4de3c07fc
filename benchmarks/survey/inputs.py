"""Made-up data and requests, in shapes that no other suite uses. Each is a dictionary of the API's fields."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import KDTree
from sklearn.metrics.pairwise import rbf_kernel

Fields = dict[str, Any]
Maker = Callable[[int, np.random.Generator], Fields]


def features(dimension: int, *, positive: bool = False) -> Maker:
    """Float32 rows in 30 clusters of unequal size, with a shared direction and a falling spectrum, like embeddings."""

    def make(n: int, rng: np.random.Generator) -> Fields:
        centres = rng.standard_normal((30, dimension), np.float32) + rng.standard_normal(dimension, np.float32)
        rows = centres[(30 * rng.random(n) ** 2).astype(int)] + rng.standard_normal((n, dimension), np.float32)
        rows *= np.arange(1, dimension + 1, dtype=np.float32) ** -0.3
        return {"features": np.maximum(rows, 0) if positive else rows}

    return make


def matrix(dtype: str, rank: int | None = None, name: str = "kernel_matrix") -> Maker:
    """A Gram matrix of this `rank`, or else a Gaussian kernel of full rank. Its eigenvalues are at most 1."""

    def make(n: int, rng: np.random.Generator) -> Fields:
        rows = features(rank or 12)(n, rng)["features"].astype(np.float64)
        gram = rows @ rows.T if rank else rbf_kernel(rows, gamma=0.1)
        return {name: ((gram + gram.T) / (2 * np.abs(gram).sum(axis=1).max())).astype(dtype)}

    return make


def graph(n: int, rng: np.random.Generator) -> Fields:
    """Points in a square, each joined to its 8 nearest."""
    points = rng.random((n, 2))
    pairs = np.column_stack([np.repeat(np.arange(n), 8), KDTree(points).query(points, range(2, 10))[1].ravel()])
    sources, targets = np.divmod(np.unique(np.sort(pairs) @ [n, 1]), n)
    return {"graph": {"sources": sources, "targets": targets}}


def nothing(n: int, rng: np.random.Generator) -> Fields:
    return {}


def scores(n: int, rng: np.random.Generator) -> Fields:
    return {"scores": rng.gumbel(size=n)}


def targets(n: int, rng: np.random.Generator) -> Fields:
    return {"targets": rng.integers(2, size=n).astype(np.float64)}


def some(name: str, count: int) -> Maker:
    """`count` distinct items as the field `name`."""
    return lambda n, rng: {name: rng.choice(n, count, replace=False)}


def hits(n: int, rng: np.random.Generator) -> Fields:
    """A fifth of the items as candidates."""
    return some("candidates", n // 5)(n, rng)


def scored_hits(n: int, rng: np.random.Generator) -> Fields:
    return hits(n, rng) | scores(n // 5, rng)


def queries(n: int, rng: np.random.Generator) -> Fields:
    return {"queries": [scored_hits(n, rng) | {"size": 12} for _ in range(30)]}


def subsets(size: int) -> Maker:
    """200 subsets of this `size`."""
    return lambda n, rng: {"subsets": np.array([rng.choice(n, size, replace=False) for _ in range(200)])}


def half(n: int, rng: np.random.Generator) -> Fields:
    return {"size": n // 2}


def measurements(n: int, rng: np.random.Generator) -> Fields:
    return some("nodes", 60)(n, rng) | {"values": rng.standard_normal(60)}


def slates(n: int, rng: np.random.Generator) -> Fields:
    """One observation for every 10 items: 4 chosen of 30 on offer."""
    offers = [rng.choice(n, 30, replace=False) for _ in range(n // 10)]
    return {"observations": [{"candidates": offer, "chosen": offer[:4]} for offer in offers]}


def with_copies(dimension: int) -> Maker:
    """`features`, of which a tenth are near copies of others."""

    def make(n: int, rng: np.random.Generator) -> Fields:
        rows = features(dimension)(n, rng)["features"]
        noise = 0.01 * rng.standard_normal((n // 10, dimension), np.float32)
        rows[rng.choice(n, n // 10, replace=False)] = rows[rng.integers(n, size=n // 10)] + noise
        return {"features": rows}

    return make


def query_vector(dimension: int) -> Maker:
    return lambda n, rng: {"query": features(dimension)(1, rng)["features"][0]}


def judged_queries(n: int, rng: np.random.Generator) -> Fields:
    """Ten queries, each with its first 20 hits judged."""
    asked = [scored_hits(n, rng) for _ in range(10)]
    for query in asked:
        relevant = enumerate(query["candidates"][:20].tolist())
        query["judgments"] = [{"id": item, "gain": 1, "intents": [str(place % 4)]} for place, item in relevant]
    return {"queries": asked}


def measured_sample(n: int, rng: np.random.Generator) -> Fields:
    """A value for one item in 20."""
    return {
        "sample": np.sort(rng.choice(n, n // 20, replace=False)),
        "weights": np.full(n // 20, 20.0),
        "values": rng.random(n // 20),
    }
