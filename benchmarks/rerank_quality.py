"""What re-ranked lists are worth: intents covered beside the peers, the depth of the fetch, and rules on MovieLens."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from pyversity import diversify

from benchmarks.harness import Table
from benchmarks.rerank_data import Catalogue, Judged, ambient, banking77, genres, intents, movielens
from benchmarks.rerank_peer import dartboard
from dppserve import DPP, Blend, Cap, Quota, rerank
from dppserve.runtime.arrays import Floats, Indices

SIZE = 10
DISCOUNTS = 1 / np.log2(np.arange(SIZE) + 2)
DEPTHS = (20, 50, 200, 1000, 4000)
Ranker = Callable[[Judged], Indices]


def run(data: Path) -> Iterator[Table]:
    bank, clinc, web = data / "text/banking77", data / "check/text/clinc150", ambient(data)
    sets = [
        ("AMBIENT, by rank", web, False),
        ("... its half that was not tuned on", web[1::2], False),
        ("AMBIENT, by cosine", ambient(data, by_cosine=True), True),
        ("Banking77, several intents", intents(bank, "multi_queries"), True),
        ("CLINC150, several intents", intents(clinc, "multi_queries"), True),
        ("Banking77, one intent", intents(bank, "queries"), True),
        ("CLINC150, one intent", intents(clinc, "queries"), True),
        ("Banking77, several intents, BM25", intents(bank, "multi_queries", bm25=True), False),
        ("Banking77, one intent, BM25", intents(bank, "queries", bm25=True), False),
        ("CLINC150, several intents, BM25", intents(clinc, "multi_queries", bm25=True), False),
        ("CLINC150, one intent, BM25", intents(clinc, "queries", bm25=True), False),
    ]
    yield Table(
        "Intents covered by a page of ten",
        "α-nDCG@10 (α = 0.5) is near 1 when a page serves every meaning of its query early. Queries have 200 hits, "
        "or AMBIENT's 100, and dppserve has its default diversity. Each row's best peer is picked from pyversity's "
        "five strategies at five diversities and Dartboard at six widths. Scores that are not cosines are rescaled "
        "to suit them. ± is the lead's standard error.\n\n"
        "`coverage` was tuned on Banking77 (by cosine, rank and BM25), model-written requests on 109 small topics, "
        "Debian's package descriptions and AMBIENT's even-numbered queries. A late change to when it trusts ranks came "
        "after a look at the odd ones. Nothing was fitted to CLINC150, but it is no clean hold-out: the method was "
        "redesigned after earlier ones fell short on it.",
        [
            "Queries",
            "Score order",
            "`dpp`",
            "`mmr`",
            "Best peer",
            "`coverage`",
            "Its lead",
            "Precision: order, coverage",
        ],
        [_against_peers(*one) for one in sets],
    )
    yield Table(
        "The depth of the fetch",
        "α-nDCG@10 at the default diversity on Banking77, always against the ideal list of the 200 best hits.",
        ["Queries", "Strategy", *(f"{depth:,} hits" for depth in DEPTHS)],
        [row for kind in ("multi_queries", "queries") for row in _by_depth(intents(bank, kind, max(DEPTHS)), kind)],
    )
    search, films = banking77(data), movielens(data)
    yield Table(
        "Rules and variety on MovieLens",
        "Ten of each of 200 users' 100 best unseen films. nDCG@10 counts held-out likes.",
        ["Request", "nDCG", "Genres a page", "Full pages", "Pages with two comedies"],
        list(_films(films, genres(data))),
    )
    yield Table(
        "`dpp` beside pyversity and beside sampling",
        "At diversity 0.5, twenty results from the 100 and the 1,000 best of each Banking77 query and MovieLens user. "
        "Precision is of ten of Banking77's 100 best hits; sampling makes 20 seeded draws a query.",
        ["Measure", "Value"],
        [["Lists that are pyversity's", _agreement([search, films])], *_precisions(search)],
    )


def _alpha_ndcg(query: Judged, page: Indices) -> float:
    """Each repeat of an intent is worth half as much."""
    hits, worth, ideal = query.serves[:200].astype(float), np.ones(query.serves.shape[1]), 0.0
    for discount in DISCOUNTS:
        best = (hits @ worth).argmax()
        ideal, worth, hits[best] = ideal + discount * hits[best] @ worth, worth * 0.5 ** hits[best], 0
    serves = query.serves[page]
    return float((serves * 0.5 ** (serves.cumsum(axis=0) - serves)).sum(axis=1) @ DISCOUNTS / (ideal or 1))


def _worth(queries: Sequence[Judged], ranker: Ranker) -> Floats:
    return np.array([_alpha_ndcg(query, ranker(query)) for query in queries])


def _ours(strategy: Any, diversity: float | None = None, depth: int | None = None) -> Ranker:
    return lambda query: (
        rerank(query.features[:depth], query.scores[:depth], SIZE, diversity, strategy=strategy).indices
    )


def _peers(are_cosines: bool) -> Iterator[tuple[str, Ranker]]:
    def mapped(scores: Floats, low: float, high: float) -> Floats:
        return scores if are_cosines else np.interp(scores, [scores.min(), scores.max()], [low, high])

    for name, δ in product(["mmr", "msd", "dpp", "cover", "ssd"], [0.1, 0.3, 0.5, 0.7, 0.9]):
        yield (
            f"{name.upper()} {δ}",
            lambda q, n=name, δ=δ: diversify(q.features, mapped(q.scores, 0, 1), SIZE, n, δ).indices,
        )
    for sigma in (0.03, 0.05, 0.07, 0.1, 0.15, 0.2):
        yield (
            f"Dartboard {sigma}",
            lambda q, sigma=sigma: dartboard(q.features, mapped(q.scores, 0.3, 0.7), SIZE, sigma),
        )


def _against_peers(name: str, queries: Sequence[Judged], are_cosines: bool) -> list[object]:
    peers = {label: _worth(queries, ranker) for label, ranker in _peers(are_cosines)}
    best = max(peers, key=lambda label: peers[label].mean())
    plain, covering = _ours("dpp", 0), _ours("coverage")
    order, dpp, mmr, coverage = (_worth(queries, ranker) for ranker in (plain, _ours("dpp"), _ours("mmr"), covering))
    lead = coverage - peers[best]
    precisions = [np.mean([q.serves[ranker(q)].any(axis=1) for q in queries]) for ranker in (plain, covering)]
    return [
        *(name, f"{order.mean():.3f}", f"{dpp.mean():.3f}", f"{mmr.mean():.3f}", f"{peers[best].mean():.3f} ({best})"),
        f"**{coverage.mean():.3f}**",
        f"{lead.mean():+.3f} ± {lead.std(ddof=1) / len(lead) ** 0.5:.3f}",
        ", ".join(f"{precision:.2f}" for precision in precisions),
    ]


def _by_depth(queries: Sequence[Judged], kind: str) -> Iterator[list[object]]:
    for strategy in ("dpp", "coverage"):
        means = (f"{_worth(queries, _ours(strategy, depth=depth)).mean():.3f}" for depth in DEPTHS)
        yield ["One intent" if kind == "queries" else "Several intents", f"`{strategy}`", *means]


def _films(films: Catalogue, kinds: list[list[str]]) -> Iterator[list[object]]:
    requests: dict[str, Callable[[list[list[str]]], dict[str, Any]]] = {
        "Score order": lambda _: {"diversity": 0},
        "`dpp`": lambda _: {},
        "`dpp` at diversity 0.8": lambda _: {"diversity": 0.8},
        "`coverage`": lambda _: {"strategy": "coverage"},
        "`dpp`, genres blended in at 0.8": lambda own: {"blend": [Blend(own, 0.8)]},
        "A quota of two comedies": lambda own: {"quotas": [Quota(own, "Comedy", 2)]},
        "A cap of two a genre": lambda own: {"caps": [Cap(own, 2)]},
        "The same cap, soft": lambda own: {"caps": [Cap(own, 2, soft=True)]},
    }
    for name, controls in requests.items():
        pages = [
            rows[rerank(films.features[rows], scores, **controls([kinds[row] for row in rows])).indices]
            for rows, scores in films.hits(100)
        ]
        ndcg = [
            liked[page] @ DISCOUNTS[: len(page)] / DISCOUNTS[: liked.sum()].sum()
            for liked, page in zip(films.relevant, pages, strict=True)
        ]
        yield [
            *(name, f"{np.mean(ndcg):.3f}"),
            f"{np.mean([len({kind for row in page for kind in kinds[row]}) for page in pages]):.2f}",
            sum(len(page) == SIZE for page in pages),
            sum(sum("Comedy" in kinds[row] for row in page) >= 2 for page in pages),
        ]


def _agreement(catalogues: Sequence[Catalogue]) -> str:
    same = [
        np.array_equal(*(call(one.features[rows], scores, 20).indices for call in (rerank, diversify)))
        for one, n in product(catalogues, [100, 1000])
        for rows, scores in one.hits(n)
    ]
    return f"{sum(same)} of {len(same)}"


def _precisions(search: Catalogue) -> Iterator[list[object]]:
    def drawn(diversity: float) -> Callable[[Floats, Floats], Indices]:
        return lambda x, scores: DPP.of_features(x, scores=scores, diversity=diversity).law(SIZE).sample(20, rng=0)

    for name, choose in [
        ("re-ranked", lambda x, scores: rerank(x, scores).indices),
        ("sampled at its default diversity, 0.2", drawn(0.2)),
        ("sampled at 0.5", drawn(0.5)),
    ]:
        pages = [rows[np.asarray(choose(search.features[rows], scores))] for rows, scores in search.hits(100)]
        yield [
            f"Precision, {name}",
            f"{np.mean([ok[page] for ok, page in zip(search.relevant, pages, strict=True)]):.2f}",
        ]
