"""What re-ranked lists are worth: agreement with pyversity, precision beside sampling, and nDCG against variety."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from pyversity import diversify

from benchmarks.harness import Table, serve
from benchmarks.rerank_data import Catalogue, banking77, movielens
from dppserve.kernels.scores import in_bands
from dppserve.reranking import rerank
from dppserve.runtime.arrays import Floats, Indices, as_flat

PLOT = "img/rerank-ndcg-diversity.png"
SIZE, CANDIDATES, DRAWS = 10, 100, 20
DIVERSITIES = [0, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 1]
NEAR_TIE = 1e-4
RANKERS: dict[str, Callable[[Floats, Floats, float], Indices]] = {
    "dppserve": lambda features, scores, diversity: rerank(features, scores, SIZE, diversity).indices,
    "pyversity DPP": lambda features, scores, diversity: diversify(features, scores, SIZE, "dpp", diversity).indices,
    "pyversity MMR": lambda features, scores, diversity: diversify(features, scores, SIZE, "mmr", diversity).indices,
}


def run(data: Path) -> Iterator[Table]:
    search, films = banking77(data), movielens(data)
    yield Table(
        "The same lists as pyversity 0.2.0",
        "Twenty results at diversity 0.5. Queries with boosts or masks are set aside. A near-tie is a first difference "
        f"between two items whose gains, from float64 determinants, are within {NEAR_TIE:g}.",
        ["Data", "Candidates", "Queries", "With boosts or masks", "Same list", "Near-tie", "Different"],
        [_agreement(catalogue, n) for catalogue, n in product([search, films], [100, 1000, None])],
    )
    yield Table(
        "Precision of re-ranked and sampled lists on Banking77",
        f"Ten of the {CANDIDATES} best hits for each of 50 queries, over HTTP; {DRAWS} seeded draws a query. A hit is "
        "relevant if it has the query's category. Distance is the mean cosine distance within a list.",
        ["List", "Precision@10", "Distance"],
        list(_precisions(search)),
    )
    curves = {name: [_worth(films, ranker, diversity) for diversity in DIVERSITIES] for name, ranker in RANKERS.items()}
    _plot(curves)
    yield Table(
        "nDCG against diversity on MovieLens",
        f"Ten of each of 200 users' {CANDIDATES} best unseen films. nDCG@10 counts held-out likes; distance is the "
        "mean cosine distance within a list. Each library reads `diversity` in its own way, so compare the curves.",
        ["Diversity", *(f"{name} {measure}" for name in RANKERS for measure in ("nDCG", "distance"))],
        [[f"{δ:g}", *(x for curve in curves.values() for x in curve[step])] for step, δ in enumerate(DIVERSITIES)],
        PLOT,
    )


def _cosines(features: Floats) -> Floats:
    units = features.astype(np.float64)
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    return units @ units.T


def _distance(catalogue: Catalogue, lists: Sequence[Indices]) -> float:
    return float(np.mean([1 - _cosines(catalogue.features[rows])[np.triu_indices(SIZE, 1)] for rows in lists]))


def _agreement(catalogue: Catalogue, n: int | None) -> list[object]:
    counts = dict.fromkeys(["wild", "same", "tie", "different"], 0)
    for rows, scores in catalogue.hits(n):
        features, (z, bands) = catalogue.features[rows], in_bands(as_flat(scores, "scores"))
        ours, theirs = rerank(features, scores, 20).indices, diversify(features, scores, 20).indices
        if bands.any() or (ours == theirs).all():
            counts["wild" if bands.any() else "same"] += 1
            continue
        starts = [items[: np.argmax(ours != theirs) + 1] for items in (ours, theirs)]
        gains = [(z[items[-1]] + np.linalg.slogdet(_cosines(features[items]))[1]) / 2 for items in starts]
        counts["tie" if abs(gains[0] - gains[1]) < NEAR_TIE else "different"] += 1
    return [catalogue.name, n or len(catalogue.features), len(catalogue.scores), *counts.values()]


def _precisions(catalogue: Catalogue) -> Iterator[list[object]]:
    with serve() as server:
        connection = server.connect()
        dataset = connection.upload(catalogue.features)
        for name, path, fields in [
            ("Score order", "/v1/rerank", {"diversity": 0}),
            ("Re-ranked, default diversity (0.5)", "/v1/rerank", {}),
            ("Sampled, default diversity (0.2)", "/v1/m-dpp/sample", {"n_samples": DRAWS, "seed": 0}),
            ("Sampled, diversity 0.5", "/v1/m-dpp/sample", {"n_samples": DRAWS, "seed": 0, "diversity": 0.5}),
        ]:
            lists, right = [], []
            for relevant, (rows, scores) in zip(catalogue.relevant, catalogue.hits(CANDIDATES), strict=True):
                query = {"dataset": dataset, "candidates": rows, "scores": scores, "size": SIZE}
                answer = connection.call(path, query | fields)
                for drawn in answer.get("samples") or [{"indices": [item["index"] for item in answer["results"]]}]:
                    lists.append(rows[drawn["indices"]])
                    right.append(relevant[lists[-1]])
            yield [name, float(np.mean(right)), _distance(catalogue, lists)]


def _worth(
    catalogue: Catalogue, ranker: Callable[[Floats, Floats, float], Indices], diversity: float
) -> tuple[float, float]:
    """Mean nDCG and distance."""
    lists = [rows[ranker(catalogue.features[rows], scores, diversity)] for rows, scores in catalogue.hits(CANDIDATES)]
    discounts = 1 / np.log2(np.arange(SIZE) + 2)
    ndcg = [
        liked[rows] @ discounts / discounts[: liked.sum()].sum()
        for liked, rows in zip(catalogue.relevant, lists, strict=True)
    ]
    return float(np.mean(ndcg)), _distance(catalogue, lists)


def _plot(curves: dict[str, list[tuple[float, float]]]) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    for (name, curve), style in zip(curves.items(), ["o-", "x--", "s:"], strict=True):
        ndcg, distance = zip(*curve, strict=True)
        axes.plot(distance, ndcg, style, label=name, markersize=4)
    for diversity, (ndcg_at, distance_at) in zip(DIVERSITIES, curves["dppserve"], strict=True):
        if diversity not in (0.2, 0.3, 0.4, 0.6):
            axes.annotate(f"{diversity:g}", (distance_at, ndcg_at), (4, 5), textcoords="offset points", color="C0")
    axes.set(xlabel="Mean cosine distance within the list", ylabel="nDCG@10")
    axes.set_title("MovieLens, 10 of 100 (labels: dppserve's diversity)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(Path(__file__).parent.parent / "docs" / PLOT, dpi=100)
    plt.close(figure)
