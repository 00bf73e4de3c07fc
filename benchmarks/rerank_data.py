"""Search queries and users of MovieLens, with their scores and what is known to be relevant to them."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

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


def genres(data: Path) -> list[list[str]]:
    """Of each film."""
    return [cell.split("|") for cell in _column(data / "recs/movielens_items.csv", "genres")]


class Judged(NamedTuple):
    """One query's hits, best first. `serves` has a row for each hit and a column for each of the query's intents."""

    features: Floats
    scores: Floats
    serves: np.ndarray


def intents(stem: Path, queries: str, depth: int = 200, *, bm25: bool = False) -> list[Judged]:
    """The best documents for the `queries` ("queries" or "multi_queries"), each of whose categories is an intent."""
    documents, vectors = (_units(Path(f"{stem}_{part}_emb.npy")) for part in ("docs", queries))
    held, asked = Path(f"{stem}_docs.csv"), Path(f"{stem}_{queries}.csv")
    scores = _bm25(_column(held, "text"), _column(asked, "text")) if bm25 else vectors @ documents.T
    categories, wanted = _column(held, "category"), _column(asked, "category" if queries == "queries" else "categories")
    return [
        Judged(documents[rows], own[rows].astype(float), categories[rows, None] == cell.split("|"))
        for own, rows, cell in zip(scores, np.argsort(-scores, kind="stable")[:, :depth], wanted, strict=True)
    ]


def ambient(data: Path, *, by_cosine: bool = False) -> list[Judged]:
    """A web engine's 100 results for each of 44 ambiguous queries, scored 1 / (60 + rank) or by cosine."""
    path, features = data / "search/ambient_results.csv", _units(data / "search/ambient_results_emb.npy")
    owners, ranks, cells = (_column(path, name) for name in ("query", "rank", "subtopics"))
    judged = []
    for number, query in enumerate(_units(data / "search/ambient_queries_emb.npy")):
        rows = np.flatnonzero(owners == str(number))
        scores = (features[rows] @ query).astype(float) if by_cosine else 1 / (60 + ranks[rows].astype(float))
        order = np.argsort(-scores, kind="stable")
        subtopics = [set(filter(None, cell.split("|"))) for cell in cells[rows[order]]]
        serves = np.array([[one in own for one in sorted(set().union(*subtopics))] for own in subtopics])
        judged.append(Judged(features[rows[order]], scores[order], serves))
    return judged


def _bm25(documents: np.ndarray, queries: np.ndarray) -> Floats:
    """With k1 = 1.2 and b = 0.75."""
    words = CountVectorizer(dtype=np.float32)
    counts = words.fit_transform(documents).toarray()
    lengths, holders = counts.sum(axis=1, keepdims=True), (counts > 0).sum(axis=0)
    rarity = np.log(1 + (len(counts) - holders + 0.5) / (holders + 0.5))
    weights = rarity * counts * 2.2 / (counts + 1.2 * (0.25 + 0.75 * lengths / lengths.mean()))
    return (words.transform(queries) > 0) @ weights.T


def _units(path: Path) -> Floats:
    vectors = np.load(path).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def _column(path: Path, name: str) -> np.ndarray:
    with path.open(encoding="utf-8", newline="") as file:
        return np.array([row[name] for row in csv.DictReader(file)])
