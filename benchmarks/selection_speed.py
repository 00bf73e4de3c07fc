"""`select` beside apricot and scikit-learn. Peers are slow, so each runs once."""

import tracemalloc
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from apricot import FacilityLocationSelection
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.metrics import pairwise_distances_argmin, pairwise_distances_argmin_min
from sklearn.preprocessing import normalize

from benchmarks.harness import Table, duration, race, timed, verdict
from benchmarks.selection_quality import table
from dppserve import select


def run(data: Path) -> Iterator[Table]:
    banking = np.load(data / "text/banking77_docs_emb.npy").astype(np.float32)
    letter = table(data / "tabular/letter.csv.gz", 0)[0][:16_000]
    FacilityLocationSelection(2).fit(letter[:50].astype(float))
    select(letter, 2)
    rows = []
    for name, features, size in [("Banking77", banking, 100), ("Banking77", banking, 1000), ("Letter", letter, 300)]:
        peer = FacilityLocationSelection(size)
        seconds = timed(partial(peer.fit, features.astype(float)))
        rows.append([f"{name}, {_shape(features)}", size, "apricot", *_compared(features, peer.ranking, seconds, 10)])
    for n_items, size, model, target in [
        (100_000, 100, KMeans, 3),
        (100_000, 1000, KMeans, 3),
        (1_000_000, 1000, MiniBatchKMeans, 1),
    ]:
        features, peer = _mixture(n_items), model(size, random_state=0)
        seconds = timed(partial(peer.fit, features))
        nearest = pairwise_distances_argmin(peer.cluster_centers_, features)
        rows.append(
            [f"mixture, {_shape(features)}", size, model.__name__, *_compared(features, nearest, seconds, target)]
        )
    tracemalloc.start()
    select(features, 1000, rng=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    yield Table(
        "Choosing representative rows",
        "The mixture is unit vectors round 200 centres. apricot runs its default, lazy greedy facility location. The "
        "last column is our mean squared distance to a chosen row over the peer's, so below 1 is better. On the "
        f"million rows, which take {features.nbytes / 1e6:.0f} MB, `select` allocates at most {peak / 1e6:.0f} MB.",
        ["data", "size", "peer", "dppserve", "peer's time", "ratio", "target", "squared distance"],
        rows,
    )


def _shape(features: np.ndarray) -> str:
    return f"{len(features):,} x {features.shape[1]}"


def _mixture(n_items: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    groups = rng.choice(200, n_items, p=rng.dirichlet(np.ones(200)))
    features = rng.standard_normal((n_items, 64), np.float32)
    features += rng.standard_normal((200, 64), np.float32)[groups]
    return normalize(features, copy=False)


def _compared(features: np.ndarray, theirs: np.ndarray, peer_seconds: float, target: float) -> list[object]:
    chosen = []
    rounds = 3 if len(features) < 100_000 or len(theirs) < 1000 else 1
    [ours] = race(
        lambda: chosen.append(select(features, len(theirs), rng=0).indices), seconds=0, rounds=rounds, warm=False
    )
    probes, ratio = features[:100_000], peer_seconds / ours.median
    errors = [np.mean(pairwise_distances_argmin_min(probes, features[rows])[1] ** 2) for rows in (chosen[0], theirs)]
    return [
        duration(ours.median),
        duration(peer_seconds),
        ratio,
        verdict(ratio, target),
        f"{errors[0] / errors[1]:.3f}",
    ]
