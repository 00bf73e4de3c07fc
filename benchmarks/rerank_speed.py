"""Re-ranking against its peers, in one process and over HTTP."""

import base64
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from langchain_core.vectorstores.utils import maximal_marginal_relevance
from pyversity import diversify

from benchmarks.harness import Connection, Table, duration, encode, race, serve, serve_peer, verdict
from benchmarks.rerank_data import Catalogue, banking77
from benchmarks.rerank_peer import dartboard
from dppserve import Similarity, rerank

SIZE = 10
# Each is given the hits' vectors and scores, and the diversity. LangChain wants a query, so it gets the best hit.
PEERS: dict[str, Callable[..., object]] = {
    "pyversity DPP": lambda x, scores, diversity: diversify(x, scores, SIZE, "dpp", diversity),
    "pyversity MMR": lambda x, scores, diversity: diversify(x, scores, SIZE, "mmr", diversity),
    "Dartboard": lambda x, scores, _: dartboard(x, scores, SIZE, 0.1),
    "LangChain": lambda x, _, diversity: maximal_marginal_relevance(x[0], x, 1 - diversity, SIZE),
}
# The strategy, the diversity, the numbers of hits, and how many times faster than each peer it should be.
RACES = [
    ("dpp", 0.5, (100, 1000), {"pyversity DPP": 2}),
    ("dpp", 0.9, (1000,), {"pyversity DPP": 2}),
    ("coverage", 0.5, (200, 1000), {"pyversity DPP": 2, "Dartboard": 10}),
    ("mmr", 0.5, (200, 1000), {"pyversity MMR": 5, "LangChain": 50}),
]


def run(data: Path) -> Iterator[Table]:
    search = banking77(data)
    yield Table(
        "Re-ranking in one process",
        "The median time to pick ten of Banking77's best hits, of 384 float32 numbers each. *Arrays* gives `rerank` "
        "the same arrays as the peer. *Checked* gives it a `Similarity`, as a catalogue would, and is held to the "
        "target. Dartboard is the NumPy version in `benchmarks/rerank_peer.py`.",
        ["Strategy", "Hits", "Peer", "Its time", "Arrays", "Ratio", "Checked", "Ratio", "Target"],
        [
            row
            for strategy, δ, counts, targets in RACES
            for n in counts
            for row in _race(search, strategy, δ, n, targets)
        ],
    )
    with serve() as ours, serve_peer("benchmarks.rerank_peer:app") as peer:
        to_ours, to_peer = ours.connect(), peer.connect()
        dataset = _store(search, to_ours, to_peer)
        yield Table(
            "Re-ranking over HTTP",
            "One keep-alive client on loopback, and one worker. The peer is pyversity behind an `async` FastAPI route, "
            "its quickest form, and returns the same lists. *Inline* sends the vectors: as base64 to dppserve, as JSON "
            "to the peer. *Every rule* uses all the rules at once, with a filter, a boost and a `temperature`.",
            ["Request", "Hits", "Against", "Its median", "dppserve median", "p99", "Ratio", "Target"],
            [*_against_peer(search, dataset, to_ours, to_peer), *_with_every_rule(search, dataset, to_ours)],
        )


def _in_turn(call: Callable[..., object], cases: Sequence[tuple[Any, ...]]) -> Callable[[], object]:
    turns = cycle(cases)
    return lambda: call(*next(turns))


def _race(
    search: Catalogue, strategy: Any, diversity: float, n: int, targets: dict[str, int]
) -> Iterator[list[object]]:
    whole, hits = Similarity.of_features(search.features), search.hits(n)
    arrays, ours = [(search.features[rows], scores) for rows, scores in hits], partial(rerank, strategy=strategy)
    raw, checked, *peers = race(
        _in_turn(ours, [(*case, SIZE, diversity) for case in arrays]),
        _in_turn(ours, [(whole.take(rows), scores, SIZE, diversity) for rows, scores in hits]),
        *(_in_turn(PEERS[name], [(*case, diversity) for case in arrays]) for name in targets),
        seconds=0.25,
    )
    for (name, target), peer in zip(targets.items(), peers, strict=True):
        ratio = peer.median / checked.median
        yield [
            *(f"`{strategy}`" + f" at {diversity}" * (diversity != 0.5), n, name, duration(peer.median)),
            *(duration(raw.median), peer.median / raw.median, duration(checked.median), ratio, verdict(ratio, target)),
        ]


def _store(search: Catalogue, to_ours: Connection, to_peer: Connection) -> str:
    rng, n = np.random.default_rng(0), len(search.features)
    to_peer.call("/catalogue", {"ids": _ids(range(n)), "features": search.features})
    labels = {
        "attributes": {"brand": [f"brand-{number}" for number in rng.integers(0, 20, n)]},
        "tags": {"genre": [[f"genre-{number}" for number in rng.choice(15, 2, replace=False)] for _ in range(n)]},
    }
    return to_ours.call("/v1/datasets", {"ids": _ids(range(n))} | _packed(search.features) | labels)["id"]


def _against_peer(search: Catalogue, dataset: str, to_ours: Connection, to_peer: Connection) -> Iterator[list[object]]:
    for route, n, target in [("by-id", 100, 3), ("by-id", 1000, 3), ("inline", 100, 10)]:
        mine, theirs = [], []
        for rows, scores in search.hits(n):
            by_id, vectors = {"candidates": _ids(rows), "scores": scores}, search.features[rows]
            sent = by_id | {"dataset": dataset} if route == "by-id" else _packed(vectors) | {"scores": scores}
            mine.append(("/v1/rerank", encode(sent)))
            theirs.append((f"/{route}", encode(by_id if route == "by-id" else {"features": vectors, "scores": scores})))
        if _order(to_peer.send(*theirs[0])) != _order(to_ours.send(*mine[0])):
            raise RuntimeError(f"the two servers disagree on {route}, {n}")
        quick, slow = race(_in_turn(to_ours.send, mine), _in_turn(to_peer.send, theirs), seconds=0.8, rounds=6)
        times, ratio = map(duration, [slow.median, quick.median, quick.p99]), slow.median / quick.median
        yield [route.replace("-", " ").capitalize(), n, "The peer", *times, ratio, verdict(ratio, target)]


def _with_every_rule(search: Catalogue, dataset: str, to_ours: Connection) -> Iterator[list[object]]:
    for strategy, n in [("dpp", 200), ("dpp", 1000), ("coverage", 200), ("coverage", 1000)]:
        plain, ruled = [], []
        for rows, scores in search.hits(n):
            ids = _ids(rows)
            fields = {"dataset": dataset, "candidates": ids, "scores": scores, "strategy": strategy}
            plain.append(("/v1/rerank", encode(fields)))
            ruled.append(("/v1/rerank", encode(fields | _every_rule(ids))))
        simple, full = race(_in_turn(to_ours.send, plain), _in_turn(to_ours.send, ruled), seconds=0.5, rounds=6)
        times, ratio = map(duration, [simple.median, full.median, full.p99]), full.median / simple.median
        outcome = f"At most 4x slower: {'met' if ratio <= 4 else 'MISSED'}"
        yield [f"Every rule, `{strategy}`", n, "No rule", *times, f"{ratio:.1f}x slower", outcome]


def _every_rule(ids: list[str]) -> dict[str, Any]:
    return {
        "include": ids[30:31],
        "slots": [{"id": ids[40], "position": 2}],
        "caps": [{"attribute": "brand", "max": 1, "window": 4}, {"attribute": "genre", "max": 3, "soft": True}],
        "quotas": [{"attribute": "genre", "value": "genre-0", "min": 2}],
        "blend": [{"attribute": "genre", "weight": 0.2}],
        "filter": [{"attribute": "brand", "none_of": ["brand-0"]}],
        "boosts": [{"by": 0.5, "attribute": "brand", "value": "brand-1"}],
        "max_similarity": 0.9,
        "shown": ids[:10],
        "window": 8,
        "temperature": 0.2,
    }


def _ids(rows: Any) -> list[str]:
    return [f"item-{row}" for row in rows]


def _packed(features: np.ndarray) -> dict[str, Any]:
    return {"features_base64": base64.b64encode(features.tobytes()).decode(), "dimension": features.shape[1]}


def _order(answer: bytes) -> list[int]:
    return [result["index"] for result in orjson.loads(answer)["results"]]
