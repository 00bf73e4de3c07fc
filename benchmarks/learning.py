"""Whether the settings that `fit_kernel` returns give better pages, for two kinds of simulated user."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import expit

from benchmarks.harness import Table
from benchmarks.rerank_data import banking77
from dppserve import Observation, Similarity, fit_kernel, rerank

USERS = {"Ignores similarity": np.inf, "Skips copies, from cosine 0.9": 0.9, "Skips copies, from cosine 0.8": 0.8}


def clicks(vectors: np.ndarray, z: np.ndarray, too_alike: float, rng: np.random.Generator) -> list[int]:
    """Going down the page, a user likes each item by its score, and skips one that is too like an earlier click."""
    clicked: list[int] = []
    for place in np.flatnonzero(rng.random(len(z)) < expit(z - 1)):
        if (vectors[clicked] @ vectors[place] < too_alike).all():
            clicked.append(place)
    return clicked


def run(data: Path) -> Iterator[Table]:
    catalogue, rng, rows = banking77(data), np.random.default_rng(0), []
    vectors, similarity = catalogue.features, Similarity.of_features(catalogue.features)
    lists = [(hits, (scores - scores.mean()) / scores.std()) for hits, scores in catalogue.hits(30)]
    for user, too_alike in USERS.items():
        seen = [Observation(clicks(vectors[hits], z, too_alike, rng), hits, z) for hits, z in lists[::2] * 12]
        fits = [fit_kernel(similarity, seen, fit_repulsion=free, rng=0) for free in (True, False)]
        precisions = []
        for diversity in (0.0, *(fit.diversity for fit in fits)):
            pages = [(h, z, rerank(similarity.take(h), z, size=8, diversity=diversity).indices) for h, z in lists[1::2]]
            visits = np.random.default_rng(1)
            precisions.append(
                np.mean([len(clicks(vectors[h[p]], z[p], too_alike, visits)) / 8 for h, z, p in pages * 100])
            )
        rows.append([user, fits[0].repulsion, fits[0].diversity, *map(float, precisions)])
    yield Table(
        "Learning: the share of a page that is clicked",
        "Settings are fitted to 300 simulated visits to 25 Banking77 queries of 30 hits, and tried on pages of 8 for "
        "25 other queries. A user likes a hit with chance 1 / (1 + exp(1 - z)).",
        ["User", "`repulsion`", "`diversity`", "Score order", "Fitted", "With `fit_repulsion: false`"],
        rows,
    )
