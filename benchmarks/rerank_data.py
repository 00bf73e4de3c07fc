"""Search queries on Banking77 and users of MovieLens, each with a score for every item."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dppserve.runtime.arrays import Floats, Indices

_PARTS = ("docs", "queries")


@dataclass(frozen=True)
class Catalogue:
    """`scores`, `relevant` and `seen` have a row for each query and a column for each item."""

    name: str
    features: Floats
    scores: Floats
    relevant: np.ndarray
    seen: np.ndarray

    def hits(self, n: int | None) -> list[tuple[Indices, Floats]]:
        """For each query its n best unseen items, best first, and their scores; or all items, in their own order."""
        if n is None:
            return [(np.arange(len(scores)), scores) for scores in self.scores]
        best = np.argsort(np.where(self.seen, np.inf, -self.scores), axis=1, kind="stable")[:, :n]
        return [(rows.copy(), scores[rows]) for rows, scores in zip(best, self.scores, strict=True)]


def banking77(data: Path) -> Catalogue:
    """A document is relevant if it has the query's category."""
    documents, queries = (np.load(data / f"text/banking77_{part}_emb.npy").astype(np.float32) for part in _PARTS)
    held, asked = (_column(data / f"text/banking77_{part}.csv", "category") for part in _PARTS)
    relevant = asked[:, None] == held
    return Catalogue("Banking77", documents, queries @ documents.T, relevant, np.zeros_like(relevant))


def movielens(data: Path) -> Catalogue:
    """A film is relevant if it is among the user's held-out likes."""
    items, users = (np.load(data / f"recs/movielens_{side}_factors.npy").copy("C") for side in ("item", "user"))
    liked, seen = np.zeros((2, len(users), len(items)), bool)
    for marks, part in [(liked, "test_likes"), (seen, "train")]:
        path = data / f"recs/movielens_user_{part}.csv"
        marks[_column(path, "user_id").astype(int), _column(path, "item_id").astype(int)] = True
    return Catalogue("MovieLens", items, users @ items.T, liked, seen)


def _column(path: Path, name: str) -> np.ndarray:
    with path.open(encoding="utf-8", newline="") as file:
        return np.array([row[name] for row in csv.DictReader(file)])
