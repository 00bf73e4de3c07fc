"""Feeds altered files to the readers, under a cap on memory and time: `python -m tests.reader_fuzz COUNT [SEED]`.

Each must give a sound dataset or a deliberate refusal. Prints the outcomes as JSON; anything else ends the process.
"""

import faulthandler
import gzip
import json
import random
import resource
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from dppserve.errors import DppError
from dppserve.text import TextModel
from dppserve_service.base.settings import Settings
from dppserve_service.schemas.files import FileOptions
from tests.service.stored import npy, parquet, read_file, workbook
from tests.tables import WordLengths

SECONDS_A_FILE = 20
MORE_ADDRESS_SPACE = 3 << 30

PIECES = [
    b'"',
    b",",
    b";",
    b"\n",
    b"\r",
    b"\0",
    b"\xff",
    b"[",
    b"]",
    b"(",
    b"-",
    b" ",
    b"|",
    b"nan",
    b"1e999",
    b"9" * 19,
]
ROLES = {"id_column": "id", "attribute_columns": ["a"], "tag_columns": ["t"], "quality_column": "q"}


def samples():
    array = np.arange(12).reshape(4, 3)
    text = b'x,v,q,id,t,a\n1.5,"[1, 2]",1,007,p|q,"b, c"\n-2,"[3, 4e1]",0,NA,,d\n'
    columns = {"id": ["007", "NA"], "x": [1.5, -2], "v": [[1, 2], [3, 4]], "q": [1, 0], "t": [["p", "q"], []]}
    columns["a"] = pa.array(["b", None]).dictionary_encode()
    edges = {"source": ["a", "1"], "target": ["1", "c"], "weight": [1.0, 2.0]}
    nested = {"id": pa.array([bytes(16), b"a" * 16], pa.uuid()), "m": [{"x": 1.5, "c": ["a"]}, None]}
    mixed = b",age,c,on,day\n0,20,a,yes,2024-01-02\n1,NA,a,no,2024-01-03\n2,1e4,b|a,,\n"
    return [
        (npy(array.astype("f4")), {"format": "npy"}),
        (npy(array.astype(">f8", order="F")), {"format": "npy", "standardize": True}),
        (npy(array.astype("f2")), {"format": "npy", "kind": "graph"}),
        (text, {"format": "csv", **ROLES}),
        (gzip.compress(text, mtime=0), {"format": "csv", **ROLES}),
        (b"1;0,5\n0,5;1\n", {"format": "csv", "kind": "kernel_matrix", "header": False, "decimal": ","}),
        (b"x\n1\n2\n", {"format": "csv", "encoding": "cp1252", "standardize": True}),
        (b"source,target,weight\na,1,1\n1,c,2\n", {"format": "csv", "kind": "graph"}),
        (parquet(columns, compression="none", store_schema=False), {"format": "parquet", **ROLES}),
        (parquet(columns), {"format": "parquet", **ROLES}),
        (parquet(nested, compression="none"), {"format": "parquet", "keep_rows": True}),
        (mixed, {"format": "csv", "keep_rows": True}),
        (
            b'{"id": 1, "m": {"x": 1.5, "c": "a"}, "t": ["p"]}\n{"id": 2, "m": {"x": null, "c": "a"}}\n',
            {"format": "jsonl"},
        ),
        (b'{"v": [1.5, 2], "w": "[1, 2]"}\n{"v": [3, 4], "w": null}\n', {"format": "jsonl", "keep_rows": True}),
        (b"1.5\n\n2\n", {"format": "lines"}),
        (b"2 2\na 0.5 1\nb -1 2e1\n", {"format": "word2vec"}),
        (b"% bip\n1 2 0.5 9\n2 1 1 9\n", {"filename": "a.txt"}),
        (b"a b {'weight': 2}\nb c {}\n", {"format": "edgelist"}),
        (b"%%MatrixMarket matrix coordinate real symmetric\n3 3 2\n2 1 0.5\n3 2 1\n", {"format": "mtx"}),
        (b"%%MatrixMarket matrix array integer general\n2 1\n1\n2\n", {"format": "mtx"}),
        (workbook(one=[["id", "x"], ["a", 1.5], ["b", 2]]), {"format": "xlsx"}),
        (parquet(edges, compression="none", store_schema=False), {"format": "parquet", "kind": "graph"}),
    ]


def altered(file, rng):
    file = bytearray(file)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, piece = rng.randrange(len(file) + 1), rng.choice([rng.choice(PIECES), rng.randbytes(1), b""])
        file[at : at + rng.choice([len(piece), len(piece), 0, 1, 5, len(file)])] = piece
    return file


def outcome(path, options):
    try:
        dataset, _ = read_file(path, FileOptions(**options), Settings(memory_budget_bytes=1 << 30))
    except DppError:
        return "refused"
    assert dataset.id == dataset.content.hash()
    assert all(np.isfinite(column).all() for column in dataset.content.numbers.values())
    rows = np.arange(dataset.n_items)
    assert dataset.rows_of(dataset.ids_of(rows)).tolist() == rows.tolist()
    return "read"


def fuzz(count, seed=0):
    rng, files, outcomes = random.Random(seed), samples(), Counter()
    TextModel.embed, TextModel.name = (
        WordLengths.embed,
        WordLengths.name,
    )  # Damage may leave only text.
    warnings.simplefilter("error", RuntimeWarning)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "file"
        for file, options in files:
            path.write_bytes(file)
            assert outcome(path, options) == "read"
        cap = psutil.Process().memory_info().vms + MORE_ADDRESS_SPACE
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for _ in range(count):
            file, options = rng.choice(files)
            path.write_bytes(file := altered(file, rng))
            faulthandler.dump_traceback_later(SECONDS_A_FILE, exit=True)
            try:
                outcomes[f"{options.get('format', 'txt')} {outcome(path, options)}"] += 1
            except Exception as error:
                error.add_note(f"{options}: {bytes(file)!r}")
                raise
    faulthandler.cancel_dump_traceback_later()
    return outcomes


if __name__ == "__main__":
    print(json.dumps(fuzz(*map(int, sys.argv[1:]))))
