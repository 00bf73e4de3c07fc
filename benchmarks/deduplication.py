"""`deduplicate` beside the neighbour indexes that SemHash uses. Each peer runs once."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.preprocessing import normalize
from vicinity import Backend, Vicinity

from benchmarks.harness import Table, duration, verdict
from dppserve import deduplicate

THRESHOLD = 0.95
N_LARGE = 200_000


def run(data: Path) -> Iterator[Table]:
    banking = np.load(data / "text/banking77_docs_emb.npy").astype(np.float32)
    deduplicate(banking)
    rows = [
        *_compared("Banking77, 4,000 x 384", banking, [Backend.USEARCH, Backend.BASIC], [True]),
        *_compared(f"blends, {N_LARGE:,} x 128", _blends(banking), [Backend.USEARCH], [True, False]),
    ]
    yield Table(
        "Dropping near copies",
        f"A copy has a cosine above {THRESHOLD}. The peer is a vicinity index with SemHash's settings: `usearch` is "
        "its default, and `basic` is exhaustive. Blends are sums of three Banking77 vectors, and a fifth are noisy "
        "copies. Recall is the number dropped, as a share of that in the exact answer.",
        ["data", "peer", "exact", "dppserve", "recall", "peer's time", "peer's recall", "ratio", "target"],
        rows,
    )


def _blends(vectors: np.ndarray) -> np.ndarray:
    rng, n_copies = np.random.default_rng(0), N_LARGE // 5
    blends = normalize(sum(vectors[rng.integers(len(vectors), size=N_LARGE), :128] for _ in range(3)))
    noise = rng.standard_normal((n_copies, 128), np.float32) * rng.random((n_copies, 1), np.float32) * 0.035
    blends[:n_copies] = blends[rng.integers(n_copies, N_LARGE, n_copies)] + noise
    return rng.permutation(blends)


def _compared(name: str, features: np.ndarray, backends: list[Backend], modes: list[bool]) -> Iterator[list[object]]:
    ours = {}
    for exact in modes:
        start = time.perf_counter()
        ours[exact] = len(deduplicate(features, THRESHOLD, exact=exact).duplicates), time.perf_counter() - start
    for backend in backends:
        start = time.perf_counter()
        theirs, peer_seconds = _dropped_by_peer(features, backend), time.perf_counter() - start
        for exact, (n_dropped, seconds) in ours.items():
            recall, peer_recall = (f"{count / ours[True][0]:.4f}" for count in (n_dropped, theirs))
            times, ratio = (duration(seconds), duration(peer_seconds)), peer_seconds / seconds
            yield [
                name,
                backend.value,
                "yes" if exact else "no",
                times[0],
                recall,
                times[1],
                peer_recall,
                ratio,
                verdict(ratio, 2),
            ]


def _dropped_by_peer(features: np.ndarray, backend: Backend) -> int:
    index = Vicinity.from_vectors_and_items(features, range(len(features)), backend_type=backend).backend
    is_kept = np.zeros(len(features), bool)
    for item, (neighbours, _) in enumerate(index.threshold(features, 1 - THRESHOLD, max_k=10)):
        is_kept[item] = not is_kept[np.asarray(neighbours, int)].any()
    return int((~is_kept).sum())
