"""How often `estimate`'s intervals hold the true mean, and how wide they are."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

from benchmarks.coreset_cases import letter
from benchmarks.harness import Table
from dppserve.coresets import CoresetProblem, CoresetSampler, estimate

N_DRAWS = 2000


def is_right(features: np.ndarray, labels: np.ndarray, n_trained: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that a classifier was not trained on, its prediction for each, and whether that is right."""
    model = LogisticRegression(C=10, max_iter=200).fit(features[:n_trained], labels[:n_trained])
    predicted = model.predict(features[n_trained:])
    return features[n_trained:], predicted, (predicted == labels[n_trained:]).astype(float)


def cases(data: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray | None]]:
    """A name, the features, the measured values, and any strata."""
    cities = pd.read_csv(data / "tabular/world_cities.csv", keep_default_na=False)
    places, countries = cities[["latitude", "longitude"]].to_numpy(), cities["countrycode"].to_numpy(str)
    sizes = np.log1p(cities["population"].to_numpy())
    warmth = 30 * np.cos(np.radians(places[:, 0])) + np.random.default_rng(0).normal(size=len(places))
    yield "Cities: log population", places, sizes, None
    yield "Cities: log population, by country", places, sizes, countries
    yield "Cities: share above 100,000", places, (sizes > np.log(1e5)).astype(float), None
    yield "Cities: a smooth field with noise", places, warmth, None
    yield "Cities: the same, by country", places, warmth, countries
    yield "Cities: latitude", places, places[:, 0], None
    yield "Cities: population", places, np.expm1(sizes), None
    texts = np.load(data / "text/banking77_docs_emb.npy").astype(np.float32)
    features, predicted, right = is_right(
        texts, pd.read_csv(data / "text/banking77_docs.csv")["category"].to_numpy(str), 1000
    )
    yield "Banking77: accuracy", features, right, None
    yield "Banking77: accuracy, by predicted class", features, right, predicted
    points, letters = letter(data)
    features, predicted, right = is_right((points - points.mean(axis=0)) / points.std(axis=0), letters, 2000)
    yield "Letter: accuracy", features, right, None


def measure(sampler: CoresetSampler, values: np.ndarray, strata: np.ndarray | None, size: int) -> list[float]:
    """The coverage, the width over the ideal, and the gain on a simple random sample."""
    found = []
    for drawn in sampler.sample(size, N_DRAWS, rng=0):
        rows = drawn.indices
        own_strata = None if strata is None else strata[rows]
        found.append(
            estimate(sampler.problem.features[rows], range(size), drawn.weights, values[rows], strata=own_strata)
        )
    means, lows, highs = np.array([(one.mean, one.low, one.high) for one in found]).T - values.mean()
    error, plain = np.sqrt(np.mean(means**2)), values.var() * (1 / size - 1 / len(values))
    return [100 * np.mean((lows <= 0) & (highs >= 0)), np.mean(highs - lows) / (3.92 * error), plain / error**2]


def run(data: Path) -> Iterator[Table]:
    rows = []
    for name, features, values, strata in cases(data):
        sampler = CoresetSampler(CoresetProblem.of(features, objective="uniform", strata=strata))
        results = [measure(sampler, values, strata, size) for size in (100, 400)]
        met = all(93 <= coverage <= 97 and width < 1.3 for coverage, width, _ in results)
        rows.append([name, *(f"{small:.3g} / {large:.3g}" for small, large in zip(*results, strict=True))])
        rows[-1].append("met" if met else "MISSED")
    yield Table(
        "Coresets: the intervals of `estimate`",
        f"95% intervals from {N_DRAWS:,} `uniform` coresets of 100 / 400 items. Width is their mean width over the "
        "ideal one, 3.92 times the true error. Gain is the variance of a simple random sample over ours. The target"
        " is a coverage of 93 to 97% at a width under 1.3.",
        ["Mean of", "Coverage, %", "Width", "Gain", "Target"],
        rows,
    )
