"""From a file in any format to one part of a dataset."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dppserve.errors import InvalidInputError
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.content import Content
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.part import read_part, write_part
from dppserve_service.disk.scratch import Scratch
from dppserve_service.ingest.formats import require_relevant, with_format
from dppserve_service.ingest.npy import finite_floats, npy_blocks
from dppserve_service.ingest.upload import Findings, Upload
from dppserve_service.schemas.files import FileOptions

if TYPE_CHECKING:
    from dppserve_service.ingest.table import Table

# Arrow and the other readers take time and memory to load, so each is imported where it is needed.


def read_file(path: Path, options: FileOptions, settings: Settings) -> tuple[Dataset, Findings]:
    """A local file as a dataset, with no data folder: it is mapped from a temporary file that goes when it does."""
    findings = Findings()
    with tempfile.TemporaryDirectory() as folder:
        part, reading = write_file(
            Upload(path, path.stat().st_size, options, settings, Scratch(Path(folder)), findings)
        )
        dataset = read_part(part, verify=False)
    dataset.reading = reading
    return dataset, findings


def write_file(upload: Upload) -> tuple[Path, dict[str, Any]]:
    """The file as a part, and how it was read. The heap holds a few blocks at a time, except for a graph or a sheet."""
    upload = with_format(upload)
    options, findings = upload.options, upload.findings
    if options.format in ("npy", "mtx"):
        part = _write_array(upload)
    else:
        from dppserve_service.ingest import edges, items

        require_relevant(upload, options.kind or "features")
        with closing(open_table(upload)) as table:
            if options.kind == "graph":
                part = write_part(upload.scratch, [edges.table_edges(table, upload)])
            else:
                part = items.write_items(table, upload)
    return part, {"filename": options.filename, "columns": findings.reading, "rows": findings.for_new_rows}


def open_table(upload: Upload) -> "Table":
    """The file's columns. Its format must be set, and be one that has columns."""
    from dppserve_service.ingest import csv_table, line_tables, parquet_table, sheets

    readers = {
        "csv": csv_table.CsvTable,
        "parquet": parquet_table.ParquetTable,
        "xlsx": sheets.sheet_table,
        "jsonl": line_tables.JsonLinesTable,
        "word2vec": line_tables.WordVectorTable,
        "edgelist": line_tables.EdgeListTable,
    }
    return readers[str(upload.options.format)](upload)


def _write_array(upload: Upload) -> Path:
    kind = upload.options.kind
    if upload.options.format == "mtx":
        from dppserve_service.ingest.matrix_market import matrix_blocks

        blocks = matrix_blocks(upload)
    elif kind == "graph":
        from dppserve_service.ingest.edges import array_edges

        require_relevant(upload, kind)
        blocks = iter([array_edges(npy_blocks(upload), upload)])
    else:
        require_relevant(upload, kind := kind or "features")
        blocks = (Content(kind, len(values), {"values": values}) for values in finite_floats(npy_blocks(upload)))
    part = write_part(upload.scratch, _some(blocks))
    if not upload.options.standardize:
        return part
    from dppserve_service.ingest.items import write_standardized

    return write_standardized(part, upload)


def _some(blocks: Iterator[Content]) -> Iterator[Content]:
    if (first := next(blocks, None)) is None:
        raise InvalidInputError("The file has no rows of data.")
    yield first
    yield from blocks
