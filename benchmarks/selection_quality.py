"""What a model learns from the rows that `select` chooses, and how good a design `spread` finds."""

import csv
import gzip
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from apricot import FacilityLocationSelection
from kmedoids import fasterpam
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import pairwise_distances, pairwise_distances_argmin
from sklearn.preprocessing import PolynomialFeatures, scale

from benchmarks.harness import Table
from dppserve import DPP, Kernel, select

SIZES = (100, 300, 1000)
N_SPLITS = 5

Labelled = tuple[np.ndarray, np.ndarray]


def run(data: Path) -> Iterator[Table]:
    sets = {
        "Banking77": _texts(data / "text/banking77_docs"),
        "Letter": table(data / "tabular/letter.csv.gz", 0),
        "CLINC150": _texts(data / "check/text/clinc150_docs"),
        "Shuttle": table(data / "check/tabular/shuttle.csv.gz", -1),
    }
    yield _first_batch(sets)
    yield _second_batch(sets)
    yield _rare_classes(*sets["Shuttle"])
    yield _designs()


def _texts(stem: Path) -> Labelled:
    with stem.with_suffix(".csv").open(encoding="utf-8") as file:
        labels = [row["category"] for row in csv.DictReader(file)]
    return np.load(f"{stem}_emb.npy").astype(np.float32), np.array(labels)


def table(path: Path, label_column: int) -> Labelled:
    """A gzipped table's standardised features, and its labels."""
    with gzip.open(path, "rt") as file:
        cells = np.array(list(csv.reader(file))[1:])
    return scale(np.delete(cells, label_column, axis=1).astype(float)).astype(np.float32), cells[:, label_column]


class Split:
    """A pool of up to 3,000 rows to choose from, and up to 4,000 others to test on."""

    def __init__(self, labelled: Labelled, seed: int) -> None:
        features, labels = labelled
        self.rng = np.random.default_rng(seed)
        order, n_pooled = self.rng.permutation(len(labels)), min(3000, 3 * len(labels) // 4)
        pool, test = order[:n_pooled], order[n_pooled : n_pooled + 4000]
        self.features, self._labels, self._test = features[pool], labels[pool], (features[test], labels[test])

    def model(self, rows: np.ndarray) -> LogisticRegression:
        return LogisticRegression(C=10, max_iter=1000).fit(self.features[rows], self._labels[rows])

    def accuracy(self, rows: np.ndarray) -> float:
        return 100 * self.model(rows).score(*self._test)


def _first_batch(sets: dict[str, Labelled]) -> Table:
    rows = []
    for name, labelled in sets.items():
        scores = defaultdict(list)
        for seed in range(N_SPLITS):
            split = Split(labelled, seed)
            features, squared = split.features, pairwise_distances(split.features) ** 2
            greedy = FacilityLocationSelection(max(SIZES)).fit(features.astype(float)).ranking
            for size in SIZES:
                centres = KMeans(size, random_state=seed).fit(features).cluster_centers_
                choices = [
                    select(features, size, rng=seed).indices,
                    greedy[:size],
                    pairwise_distances_argmin(centres, features),
                    fasterpam(squared, size, random_state=seed, n_cpu=1).medoids,
                    split.rng.choice(len(features), size, replace=False),
                ]
                scores[size].append([split.accuracy(choice) for choice in choices])
        for size, splits in scores.items():
            means = np.mean(splits, axis=0)
            leads = np.array(splits)[:, 0] - np.array(splits)[:, 1 + means[1:3].argmax()]
            lead = f"{leads.mean():+.1f} ± {leads.std(ddof=1) / np.sqrt(N_SPLITS):.1f}"
            rows.append([name, size, *(f"{mean:.1f}" for mean in means), lead])
    return Table(
        "Accuracy from the chosen rows",
        "The test accuracy, in %, of a logistic regression trained on rows chosen from 3,000 (CLINC150: 1,875), over "
        f"{N_SPLITS} splits. apricot runs facility location, and k-means gives the rows nearest its centres. The lead "
        "is over the better of those two, with its standard error. Nothing was tuned on CLINC150 or Shuttle.",
        ["data", "size", "`select`", "apricot", "k-means", "FasterPAM", "uniform", "lead"],
        rows,
    )


def _second_batch(sets: dict[str, Labelled]) -> Table:
    rows = []
    for name, labelled in sets.items():
        scores = []
        for seed in range(N_SPLITS):
            split = Split(labelled, seed)
            have = split.rng.choice(len(split.features), 300, replace=False)
            rest = np.setdiff1d(np.arange(len(split.features)), have)
            chances = np.sort(split.model(have).predict_proba(split.features))
            doubt = 1 - (chances[:, -1] - chances[:, -2])
            batches = [
                select(split.features, 200, have=have, weights=doubt**2, rng=seed).indices,
                select(split.features, 200, have=have, rng=seed).indices,
                rest[np.argsort(-doubt[rest])[:200]],
                split.rng.choice(rest, 200, replace=False),
            ]
            scores.append([split.accuracy(np.append(have, batch)) for batch in batches])
        rows.append([name, *(f"{mean:.1f}" for mean in np.mean(scores, axis=0))])
    return Table(
        "A second batch",
        "The same accuracy, after adding 200 rows to 300 random ones. Weights are (1 - margin)², where the margin is "
        "the gap between the first model's two likeliest classes.",
        ["data", "`select` with weights", "without", "smallest margins", "uniform"],
        rows,
    )


def _rare_classes(features: np.ndarray, labels: np.ndarray) -> Table:
    dpp = DPP.of_features(features[:: len(features) // 10_000])
    features, labels = features[:: len(features) // 10_000], labels[:: len(features) // 10_000]
    methods = {
        "`spread`": lambda seed: select(features, 100, goal="spread", rng=seed).indices,
        "`representative`": lambda seed: select(features, 100, rng=seed).indices,
        "a random DPP": lambda seed: dpp.sample(100, rng=seed),
        "uniform": lambda seed: np.random.default_rng(seed).choice(len(features), 100, replace=False),
    }
    found = [
        float(np.mean([len(set(labels[method(seed)])) for seed in range(N_SPLITS)])) for method in methods.values()
    ]
    method = (
        f"Classes among 100 of every fifth row of Shuttle, which hold {len(set(labels))}. Mean of {N_SPLITS} seeds."
    )
    return Table("Rare classes", method, list(methods), [found])


def _designs() -> Table:
    grid = np.array(list(product([-1.0, 0.0, 1.0], repeat=5)))
    terms, rng, rows = PolynomialFeatures(2).fit_transform(grid), np.random.default_rng(0), []
    for size in (21, 25, 30, 40):
        designs = [
            select(grid, size, goal="spread", kernel=Kernel("polynomial"), rng=seed).indices for seed in range(20)
        ]
        ours = np.array([np.linalg.slogdet(terms[design].T @ terms[design])[1] for design in designs])
        best = max(ours.max(), *(_fedorov(terms, rng.choice(len(grid), size, replace=False)) for _ in range(500)))
        efficiencies = np.exp((ours - best) / terms.shape[1])
        rows.append([size, f"{efficiencies.mean():.4f}", f"{efficiencies.min():.4f}"])
    return Table(
        "A quadratic design in five factors",
        "D-efficiency of `spread` on the 3⁵ grid over 20 seeds, against the best design that they or 500 runs of "
        "Fedorov's exchange from random starts found.",
        ["runs", "mean", "worst"],
        rows,
    )


def _fedorov(terms: np.ndarray, design: np.ndarray) -> float:
    """log det XᵀX once no exchange raises it. Runs may repeat."""
    while True:
        information = terms[design].T @ terms[design]
        solved = terms @ np.linalg.inv(information + 1e-6 * np.eye(terms.shape[1]))
        variances = np.sum(solved * terms, axis=1)
        ratios = np.outer(1 - variances[design], 1 + variances) + np.square(solved[design] @ terms.T)
        slot, run = np.unravel_index(ratios.argmax(), ratios.shape)
        if ratios[slot, run] < 1.001:
            return float(np.linalg.slogdet(information)[1])
        design[slot] = run
