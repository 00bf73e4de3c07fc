"""`query` and `filter` on a million items, beside the matrix-vector product that a search by hand starts with."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from benchmarks.harness import Server, Table, duration, encode, race, serve
from dppserve import rerank
from dppserve.runtime.arrays import Floats

N_ITEMS, DIMENSION = 1_000_000, 384


def run(data: Path) -> Iterator[Table]:
    rng = np.random.default_rng(0)
    features = rng.random((N_ITEMS, DIMENSION), np.float32)
    features -= 0.5
    query, brands = features[0].copy(), rng.integers(10, size=N_ITEMS).astype(str)
    with serve() as server:
        plain = {"dataset": _upload(server, features, brands), "query": query}
        connection = server.connect()
        bodies = {
            "Over HTTP": encode(plain),
            "Over HTTP, 90% pass a filter": encode(plain | {"filter": [{"attribute": "brand", "none_of": ["0"]}]}),
            "Over HTTP, 10% pass a filter": encode(plain | {"filter": [{"attribute": "brand", "any_of": ["0"]}]}),
        }
        calls = {"In Python": lambda: rerank(features, query=query)}
        calls |= {name: lambda body=body: connection.send("/v1/rerank", body) for name, body in bodies.items()}
        product, *timings = race(lambda: features @ query, *calls.values())
    yield Table(
        "Re-ranking by a query vector",
        f"The best 200 of {N_ITEMS:,} x {DIMENSION} float32 items, re-ranked to 10. Medians; NumPy's matrix-vector "
        f"product on the same items took {duration(product.median)}.",
        ["Call", "Time", "Matrix-vector products"],
        [[name, duration(one.median), one.median / product.median] for name, one in zip(calls, timings, strict=True)],
    )


def _upload(server: Server, features: Floats, brands: np.ndarray) -> str:
    table = pa.table({"vector": pa.FixedSizeListArray.from_arrays(features.ravel(), DIMENSION), "brand": brands})
    with tempfile.TemporaryFile() as file:
        parquet.write_table(table, file, compression="none", use_dictionary=["brand"], row_group_size=50_000)
        file.seek(0)
        url = f"{server.url}/v1/datasets/upload?format=parquet&columns=vector&attribute_columns=brand"
        return httpx.post(url, content=file, timeout=600, trust_env=False).raise_for_status().json()["id"]
