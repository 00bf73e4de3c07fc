"""Files into datasets: against the reader alone, and as they grow."""

import gzip
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import orjson
import psutil
import pyarrow as pa
from pyarrow import csv, json, parquet

from benchmarks.harness import Server, Table, duration, serve, timed, verdict
from dppserve import CoresetProblem, CoresetSampler, encode
from tests.tables import customers

ROUNDS = 3
WHOLE_READERS = {"csv": csv.read_csv, "parquet": parquet.read_table, "jsonl": json.read_json}


def run(data: Path) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder, serve() as server:
        yield growth(server, Path(folder))
        yield against_readers(server, Path(folder))
    yield mixed_coresets()


def upload(server: Server, path: Path, **options: str) -> tuple[float, int]:
    """The seconds from the first byte sent to the answer, and the size of the dataset, which is then deleted."""
    head = f"POST /v1/datasets/upload?{urlencode(options)} HTTP/1.1\r\nhost: 127.0.0.1\r\nconnection: close\r\n"
    answer = bytearray()

    def send() -> None:
        with socket.create_connection(("127.0.0.1", server.port)) as connection, path.open("rb") as file:
            connection.sendall(f"{head}content-length: {path.stat().st_size}\r\n\r\n".encode())
            connection.sendfile(file)
            while chunk := connection.recv(1 << 16):
                answer.extend(chunk)

    seconds = timed(send)
    stored = orjson.loads(answer.partition(b"\r\n\r\n")[2])
    server.connect().send(f"/v1/datasets/{stored['id']}", method="DELETE")
    return seconds, stored["size_bytes"]


def write_synced(path: Path, n_bytes: int) -> float:
    """The seconds that the disk alone needs for a new file."""
    block = np.random.default_rng(0).bytes(1 << 20)

    def write() -> None:
        with path.open("wb", buffering=0) as file:
            for start in range(0, n_bytes, len(block)):
                file.write(block[: n_bytes - start])
            os.fsync(file.fileno())

    seconds = timed(write)
    path.unlink()
    return seconds


def against_readers(server: Server, folder: Path) -> Table:
    rng, rows = np.random.default_rng(0), []
    ids = pa.array([f"item-{row}" for row in range(500_000)])
    table = pa.table({"id": ids} | {f"x{column}": rng.standard_normal(len(ids)).round(6) for column in range(16)})
    vectors = pa.FixedSizeListArray.from_arrays(rng.standard_normal(50_000 * 384, np.float32), 384)
    csv.write_csv(table, folder / "table.csv")
    (folder / "table.csv.gz").write_bytes(gzip.compress((folder / "table.csv").read_bytes(), 1))
    parquet.write_table(table, folder / "table.parquet")
    parquet.write_table(pa.table({"id": ids[:50_000], "vector": vectors}), folder / "vectors.parquet")
    lines = (orjson.dumps(row) for row in pa.table({"id": ids[:10_000], "vector": vectors[:10_000]}).to_pylist())
    (folder / "vectors.jsonl").write_bytes(b"\n".join(lines))
    csv.write_csv(customers(500_000).rename_columns({"customer_id": "id"}), folder / "mixed.csv")
    for title, name in [
        ("CSV, 500,000 x 16", "table.csv"),
        ("gzipped CSV, 500,000 x 16", "table.csv.gz"),
        ("Parquet, 500,000 x 16", "table.parquet"),
        ("Parquet, 50,000 lists of 384", "vectors.parquet"),
        ("JSON Lines, 10,000 lists of 384", "vectors.jsonl"),
        ("CSV, 500,000 x 7, mixed and with gaps", "mixed.csv"),
    ]:
        path, format = folder / name, name.split(".")[1]
        whole_reader, times = WHOLE_READERS[format], []
        for _ in range(ROUNDS + 1):
            seconds, n_bytes = upload(server, path, format=format, id_column="id")
            times.append([seconds, timed(partial(whole_reader, path)), write_synced(folder / "plain", n_bytes)])
        ours, whole, _ = medians = np.median(times[1:], axis=0)
        shares = [whole / ours, verdict(whole / ours, 0.5)]
        rows.append([title, path.stat().st_size / 1e6, *map(duration, medians), *shares])
    return Table(
        "Uploads of tables",
        "An upload over loopback HTTP, until the dataset is checked, hashed, indexed by its string ids and synced to "
        "disk, against pyarrow alone with its defaults on the same file in the page cache: `read_csv`, "
        "`read_table` or `read_json`, which only parse. Disk is a plain write "
        f"and sync of as many bytes as the dataset takes. Medians of {ROUNDS}, in turns.",
        ["File", "MB", "Upload", "pyarrow", "Disk", "Speed / pyarrow", "Target"],
        rows,
    )


def growth(server: Server, folder: Path) -> Table:
    process, path, rows = psutil.Process(server.process.pid), folder / "rows.npy", []
    block = np.random.default_rng(0).standard_normal((100_000, 32), np.float32)

    def heap() -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    def watch(done: threading.Event, sizes: list[int]) -> None:
        while not done.wait(0.01):
            sizes.append(heap())

    idle, first = heap(), 0.0
    for n_items in (100_000, 1_000_000, 10_000_000):
        with path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (n_items, 32)})
            for _ in range(n_items // len(block)):
                file.write(block.data)
        done, sizes = threading.Event(), [idle]
        threading.Thread(target=watch, args=(done, sizes)).start()
        try:
            seconds = min(upload(server, path, format="npy")[0] for _ in range(2))
        finally:
            done.set()
        speed, grown = path.stat().st_size / 1e6 / seconds, (max(sizes) - idle) / 1e6
        first = first or speed
        met = speed >= first / 2 and grown < 100
        rows.append([n_items, duration(seconds), speed, grown, "met" if met else "MISSED"])
    path.unlink()
    return Table(
        "Uploads as they grow",
        "A float32 `.npy` file of n x 32 over loopback HTTP, until it is on disk; the better of two. Heap is the "
        "server's peak resident memory that no file backs, beyond its idle size. The target is at least half the "
        "speed of the smallest file, in under 100 MB.",
        ["Items", "Time", "MB/s", "Heap, MB", "Target"],
        rows,
    )


def mixed_coresets() -> Table:
    table, size, rows = customers(5000), 300, []
    numbers = {name: table[name].to_numpy().astype(float) for name in ("age", "income", "visits", "member")}
    shares = {name: table["region"].to_numpy() == name for name in ("north", "south", "east", "west")}
    columns = np.column_stack([*numbers.values(), *shares.values()])
    centred = np.nan_to_num(columns - np.nanmean(columns, axis=0))
    as_they_are = encode(table, columns=list(numbers), standardize=False, gaps="fill")
    for title, encoded in [("The rule", encode(table)), ("Numbers as they are", as_they_are)]:
        draws = CoresetSampler(CoresetProblem.of(encoded.features)).sample(size, n_samples=1000, rng=0)
        errors = np.array([draw.weights @ centred[draw.indices] / len(centred) for draw in draws])
        gains = centred.var(axis=0) / size / np.square(errors).mean(axis=0)
        rows.append([title, *gains[:4], gains[4:].min(), "" if rows else verdict(gains.min(), 3)])
    return Table(
        "A mixed table's coreset",
        f"5,000 made-up customers with gaps, and 1,000 coresets of {size} with no options. Each figure is the variance "
        "of a column's mean under uniform draws, over that under the coreset. Region is the worst of its four shares.",
        ["Features", *map(str.capitalize, numbers), "Region", "Target"],
        rows,
    )
