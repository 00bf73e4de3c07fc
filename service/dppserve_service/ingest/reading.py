"""From a file in any format to blocks of a dataset."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve_service.base.limits import Limits
from dppserve_service.datasets.content import Content
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.part import read_part, write_part
from dppserve_service.disk.scratch import Scratch
from dppserve_service.ingest.npy import finite_floats, npy_blocks
from dppserve_service.ingest.upload import Findings, Upload
from dppserve_service.schemas.files import FileOptions

_FOR_CSV = {"delimiter", "decimal", "encoding", "skip_rows", "header", "trim"}
_FOR_ITEMS = {"id_column", "attribute_columns", "tag_columns", "tag_separator", "target_columns", "quality_column"}


def read_file(path: Path, options: FileOptions, limits: Limits) -> tuple[Dataset, Findings]:
    """A local file as a dataset, with no data folder: it is mapped from a temporary file that goes when it does."""
    findings = Findings()
    with tempfile.TemporaryDirectory() as folder:
        upload = Upload(path, path.stat().st_size, options, limits, Scratch(Path(folder)), findings)
        return read_part(write_part(upload.scratch, file_blocks(upload)), verify=False), findings


def file_blocks(upload: Upload) -> Iterator[Content]:
    """At least one block; the heap holds a few at a time, except for an edge list."""
    _require_relevant(upload.options)
    blocks = _some(_blocks(upload))
    return _standardized(blocks, upload) if upload.options.standardize else blocks


def _blocks(upload: Upload) -> Iterator[Content]:
    kind = upload.options.kind
    if upload.options.format == "npy" and kind != "graph":
        return (Content(kind, len(values), {"values": values}) for values in finite_floats(npy_blocks(upload)))
    # Arrow takes time and memory to load, so only a process that needs it does.
    from dppserve_service.ingest import csv_table, edges, items, parquet_table

    if upload.options.format == "npy":
        return edges.array_edges(npy_blocks(upload), upload)
    table = csv_table.CsvTable(upload) if upload.options.format == "csv" else parquet_table.ParquetTable(upload)
    return edges.table_edges(table, upload) if kind == "graph" else items.item_blocks(table, upload)


def _some(blocks: Iterator[Content]) -> Iterator[Content]:
    if (first := next(blocks, None)) is None:
        raise InvalidInputError("The file has no rows of data.")
    yield first
    yield from blocks


def _require_relevant(options: FileOptions) -> None:
    """Refuse an option that would be ignored."""
    by_format = {"csv": set(), "parquet": _FOR_CSV, "npy": _FOR_CSV | _FOR_ITEMS | {"columns"}}[options.format]
    by_kind = {"features": {"n_nodes"}, "graph": _FOR_ITEMS | {"standardize"}}.get(
        options.kind, {"n_nodes", "standardize"}
    )
    sent = set(options.model_dump(exclude_defaults=True))
    for unused, reason in [(by_format, f"format={options.format}"), (by_kind, f"kind={options.kind}")]:
        if ignored := sorted(sent & unused):
            raise InvalidInputError(f"{ignored[0]} has no meaning with {reason}; leave it out.")


def _standardized(blocks: Iterable[Content], upload: Upload) -> Iterator[Content]:
    """(x - mean) / deviation in each column, with the population's deviation; a constant column becomes 0.

    The raw rows are written out first, so that sums run over blocks that do not depend on the file's format.
    """
    path = write_part(upload.scratch, blocks)
    raw = read_part(path, verify=False)
    path.unlink()
    lowest, highest = raw.values.min(axis=0).astype(np.float64), raw.values.max(axis=0).astype(np.float64)
    # Dividing by a power of two is exact, and keeps the squares from overflowing or vanishing.
    unit = np.ldexp(0.5, np.frexp(np.maximum(-lowest, highest))[1])

    def scaled() -> Iterator[np.ndarray]:
        return (raw.numbers("values", rows) / unit for rows in raw.row_blocks(raw.n_items))

    constant = lowest == highest
    mean = np.where(constant, lowest / unit, sum(block.sum(axis=0) for block in scaled()) / raw.n_items)
    variance = sum(np.square(block - mean).sum(axis=0) for block in scaled()) / raw.n_items
    deviation = np.where(constant, 1, np.sqrt(variance))
    upload.findings.means = (mean * unit).tolist()
    upload.findings.scales = np.where(constant, 1, deviation * unit).tolist()
    if constant.any():
        upload.findings.note(
            f"The features {np.flatnonzero(constant)[:20].tolist()} (from 0) are constant, and became 0."
        )
    for block in map(raw.take, raw.row_blocks(raw.n_items)):
        yield replace(block, numbers=block.numbers | {"values": (block.numbers["values"] / unit - mean) / deviation})
