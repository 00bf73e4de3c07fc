"""From a file in any format to one part of a dataset. Readers are slow to load, so each loads when it is needed."""

from contextlib import closing
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dppserve_service.datasets.part import write_part
from dppserve_service.ingest.arrays import array_blocks
from dppserve_service.ingest.formats import require_relevant, settle_format
from dppserve_service.ingest.upload import Upload

if TYPE_CHECKING:
    from dppserve_service.ingest.table import Table

_TABLES = {
    "csv": "csv_table:CsvTable",
    "xlsx": "sheets:sheet_table",
    "parquet": "parquet_table:ParquetTable",
    "jsonl": "line_tables:JsonLinesTable",
    "word2vec": "line_tables:WordVectorTable",
    "edgelist": "line_tables:EdgeListTable",
}


def open_table(upload: Upload) -> "Table | None":
    """The file's columns; None for an array, which has no names for them."""
    settle_format(upload)
    reader = _TABLES.get(str(upload.options.format))
    return resolve_name(f"{__package__}.{reader}")(upload) if reader else None


def write_file(upload: Upload, table: "Table | None" = None) -> tuple[Path, dict[str, Any]]:
    """The file as a part, and how it was read. `table` is what `open_table` gave, if it has been called.

    The heap holds a few blocks at a time, except for a graph or a sheet.
    """
    if (table := table or open_table(upload)) is None:
        part = write_part(upload.scratch, array_blocks(upload))
        if upload.options.standardize:
            from dppserve_service.ingest.items import write_standardized

            part = write_standardized(part, upload)
    else:
        from dppserve_service.ingest import edges, items

        with closing(table):
            require_relevant(upload.options, kind := upload.options.kind or "features")
            is_graph = kind == "graph"
            part = write_part(upload.scratch, [edges.table_edges(table)]) if is_graph else items.write_items(table)
    findings = upload.findings
    return part, {"filename": upload.options.filename, "columns": findings.reading, "rows": findings.for_new_rows}
