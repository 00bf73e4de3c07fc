"""Exact m-DPP draws beside DPPy, in Python and over HTTP."""

import io
import itertools
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from dppy.finite_dpps import FiniteDPP
from scipy.spatial.distance import cdist

from benchmarks.dppy_peer import dppy_of, draw, unit_length
from benchmarks.harness import Server, Table, Timing, duration, encode, race, serve, serve_peer, timed, verdict
from dppserve import DPP

COLUMNS = ["case", "dppserve", "p99", "DPPy", "ratio", "target"]


def run(data: Path) -> Iterator[Table]:
    yield _in_python()
    with serve() as ours, serve_peer("benchmarks.dppy_peer:app") as theirs:
        yield from _over_http(ours, theirs, data)


def random_features(n: int, dimension: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((n, dimension), np.float32)


def _row(case: str, ours: Timing, theirs: Timing, target: float) -> list[object]:
    ratio = theirs.median / ours.median
    return [case, duration(ours.median), duration(ours.p99), duration(theirs.median), ratio, verdict(ratio, target)]


def _warm_draws(n: int, rank: int, size: int, target: float) -> list[object]:
    features, seeds = random_features(n, rank), itertools.count()
    dpp = DPP.of_features(features)
    with redirect_stdout(io.StringIO()):
        peer = dppy_of(unit_length(features) * np.sqrt(rank / n))  # the same law; unscaled, DPPy overflows
        timings = race(lambda: dpp.sample(size, rng=next(seeds)), lambda: draw(peer, size), rounds=2)
    return _row(f"n = {n:,}, rank {rank}, m = {size}", *timings, target)


def _first_draws(n: int, dimension: int, size: int) -> list[object]:
    points = random_features(n, dimension).astype(np.float64)
    matrix = np.exp(-cdist(points, points, "sqeuclidean") / dimension)
    with redirect_stdout(io.StringIO()):
        timings = race(
            lambda: DPP.of_matrix(matrix).sample(size), lambda: draw(FiniteDPP("likelihood", L=matrix), size), rounds=1
        )
    return _row(f"First draw, dense matrix, n = {n:,}, m = {size}", *timings, 3)


def _in_python() -> Table:
    cases = [(1000, 64, 10, 20), (100_000, 128, 20, 1000), (20_000, 512, 400, 200)]
    method = "Median of one draw, on standard normal features under the cosine kernel, with both decompositions kept."
    method += " A first draw starts from a Gaussian kernel's matrix, which dppserve also checks."
    rows = [*(_warm_draws(*case) for case in cases), _first_draws(300, 5, 10), _first_draws(2000, 10, 20)]
    return Table("An m-DPP draw in Python", method, COLUMNS, rows)


def _over_http(ours: Server, theirs: Server, data: Path) -> Iterator[Table]:
    documents = np.load(data / "text/banking77_docs_emb.npy")
    relevance = np.load(data / "text/banking77_queries_emb.npy").astype(float) @ documents.T.astype(float)

    def scored(count: int) -> list[dict]:
        hits = np.argsort(-relevance)[:, :count].copy()
        return [{"candidates": rows, "scores": scores[rows]} for rows, scores in zip(hits, relevance, strict=True)]

    def upload(server: Server, features: np.ndarray) -> object:
        connection = server.connect()
        if server is ours:
            return connection.upload(features)
        np.save(file := io.BytesIO(), features)
        return int(connection.send("/datasets", file.getvalue(), kind="application/octet-stream"))

    def sampler(server: Server, dataset: object, size: int, queries: list[dict]):
        bodies = itertools.cycle([encode({"dataset": dataset, "size": size} | query) for query in queries])
        connection, path = server.connect(), "/v1/m-dpp/sample" if server is ours else "/sample"
        return lambda: connection.send(path, next(bodies))

    def warm(features: np.ndarray, size: int, queries: list[dict]) -> list[Timing]:
        datasets = [upload(server, features) for server in (ours, theirs)]
        return race(*(sampler(s, d, size, queries) for s, d in zip((ours, theirs), datasets, strict=True)), seconds=2)

    def cold(server: Server, seed: int) -> float:
        features = random_features(100_000, 128, seed)
        return timed(lambda: sampler(server, upload(server, features), 50, [{}])())

    rows = [
        _row("Banking77, n = 4,000, m = 10", *warm(documents, 10, [{}]), 5),
        _row("n = 100,000, rank 128, m = 20", *warm(random_features(100_000, 128), 20, [{}]), 200),
        _row("Banking77, 10 of 25 scored hits", *warm(documents, 10, scored(25)), 3),
        _row("Banking77, 10 of 500 scored hits", *warm(documents, 10, scored(500)), 4),
    ]
    colds = np.array([[cold(server, seed) for server in (ours, theirs)] for seed in range(1, 4)])
    rows.append(_row("Upload to first draw, 100,000 x 128, m = 50", *map(Timing, colds.T), 2))
    method = (
        "Median round trip on one keep-alive connection. DPPy stands behind a plain `async` FastAPI route and keeps "
        "its decomposition; unlike dppserve it does not write uploads to disk. Scored hits are the 50 queries' nearest "
        "documents, at the default diversity."
    )
    yield Table("An m-DPP draw over HTTP", method, COLUMNS, rows)

    rows, dataset = [], upload(ours, documents)
    for count in (100, 500, 1000):
        logged = [query | {"with_probabilities": True} for query in scored(count)]
        alone, both = race(*(sampler(ours, dataset, 10, queries) for queries in (scored(count), logged)))
        rows.append([count, duration(alone.median), duration(both.median), both.median / alone.median])
    method = "The same queries, with and without `with_probabilities`, for slates of 10. DPPy has no such call."
    yield Table("A slate with its probabilities", method, ["scored hits", "draw", "with probabilities", "ratio"], rows)
