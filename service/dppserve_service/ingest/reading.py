"""From a file in any format to one part of a dataset. Readers are slow to load, so each loads when it is needed."""

import re
from contextlib import closing
from itertools import chain
from pathlib import Path, PurePath
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dppserve.errors import InvalidInputError
from dppserve_service.datasets.part import write_part
from dppserve_service.ingest.arrays import array_blocks
from dppserve_service.ingest.upload import Upload, refuse_format
from dppserve_service.schemas.files import FORMATS, FileOptions, Format

if TYPE_CHECKING:
    from dppserve_service.ingest.table import Table

_TABLES = {
    "csv": "csv_table:CsvTable",
    "xlsx": "sheets:sheet_table",
    "parquet": "parquet_table:ParquetTable",
    "jsonl": "line_tables:JsonLinesTable",
    "lines": "line_tables:TextLinesTable",
    "word2vec": "line_tables:WordVectorTable",
    "edgelist": "line_tables:EdgeListTable",
}
# Each format's name is an extension too.
_EXTENSIONS: dict[str, Format] = {"pq": "parquet", "ndjson": "jsonl", "json": "jsonl", "xlsm": "xlsx", "mm": "mtx"}
_EXTENSIONS |= dict.fromkeys(["edges", "el", "ncol"], "edgelist")
_EXTENSIONS |= dict.fromkeys(["w2v", "glove", "vec", "emb"], "word2vec")
_EXTENSIONS |= {name: name for name in FORMATS}
_NOT_READ = (
    "npz h5 hdf5 hdf h5ad nc mat pkl pickle joblib pt pth safetensors bin faiss fvecs bvecs ivecs feather arrow ipc "
    "lance orc avro xls xlsb ods numbers rds rda rdata sav dta sas7bdat arff libsvm svm db sqlite sqlite3 duckdb sql "
    "xml html yaml yml geojson gml graphml gexf net dot pdf docx png jpg jpeg zip tar tgz bz2 xz zst 7z"
)
_FOR_CSV = {"delimiter", "decimal", "quotes"}
_FOR_SHEETS = {"skip_rows", "header", "trim"}
_FOR_FEATURES = {"standardize", "gaps", "text_column", "category_columns"}
_FOR_ITEMS = {"id_column", "attribute_columns", "tag_columns", "tag_separator", "target_columns", "quality_column"}
_FOR_TABLES = _FOR_ITEMS | {"columns", "ignore_columns", "text_column", "category_columns", "gaps"}
_FOR_GRAPHS = {"n_nodes", "bipartite"}
# The options that only some formats have.
_OWN_OPTIONS = {
    "npy": set(),
    "mtx": set(),
    "csv": _FOR_TABLES | _FOR_CSV | _FOR_SHEETS | {"encoding"},
    "xlsx": _FOR_TABLES | _FOR_SHEETS | {"sheet", "decimal"},
    "parquet": _FOR_TABLES,
    "jsonl": _FOR_TABLES | {"encoding"},
    "lines": {"encoding", "skip_rows"},
    "word2vec": _FOR_TABLES | {"encoding"},
    "edgelist": _FOR_TABLES | {"encoding", "header", "skip_rows"},
}


def open_table(upload: Upload) -> "Table | None":
    """The file's columns, or None for an array. It sets `format`, and any `kind` that follows, in the upload."""
    options = upload.options = upload.options.model_copy()
    if options.format is None:
        if options.filename is None:
            raise InvalidInputError("format is required, unless there is a filename.")
        extension = PurePath(options.filename.lower().removesuffix(".gz")).suffix[1:]
        if extension in _NOT_READ.split():
            refuse_format(f"a .{extension} file")
        options.format = _EXTENSIONS.get(extension) or _format_of_text(upload, extension)
    if options.format == "edgelist":
        if options.kind not in (None, "graph"):
            raise InvalidInputError(f"An edgelist holds a graph, not kind={options.kind}.")
        options.kind = "graph"
    reader = _TABLES.get(options.format)
    return resolve_name(f"{__package__}.{reader}")(upload) if reader else None


def write_file(upload: Upload, table: "Table | None" = None) -> tuple[Path, dict[str, Any]]:
    """The file as a part, and how it was read. `table` is what `open_table` gave, if it has been called.

    The heap holds a few blocks at a time, except for a graph or a sheet.
    """
    if (table := table or open_table(upload)) is None:
        first = next(blocks := array_blocks(upload))
        _require_relevant(upload.options, first.kind)
        part = write_part(upload.scratch, chain([first], blocks))
        if upload.options.standardize:
            from dppserve_service.ingest.items import write_standardized

            part = write_standardized(part, upload)
    else:
        from dppserve_service.ingest.edges import table_edges
        from dppserve_service.ingest.items import write_items

        with closing(table):
            _require_relevant(upload.options, kind := upload.options.kind or "features")
            part = write_part(upload.scratch, [table_edges(table)]) if kind == "graph" else write_items(table)
    findings = upload.findings
    return part, {"filename": upload.options.filename, "columns": findings.reading, "rows": findings.for_new_rows}


def _require_relevant(options: FileOptions, kind: str) -> None:
    """Refuse an option that would be ignored."""
    by_format = set().union(*_OWN_OPTIONS.values()) - _OWN_OPTIONS[str(options.format)]
    by_kind = {"features": _FOR_GRAPHS, "graph": _FOR_ITEMS | _FOR_FEATURES}.get(kind, _FOR_GRAPHS | _FOR_FEATURES)
    sent = {name for name, value in options.model_dump(exclude_defaults=True).items() if value or name == "header"}
    for unused, reason in [(by_format, f"format={options.format}"), (by_kind, f"kind={kind}")]:
        if ignored := sorted(sent & unused):
            raise InvalidInputError(f"{ignored[0]} has no meaning with {reason}; leave it out.")


def _format_of_text(upload: Upload, extension: str) -> Format:
    """For a name such as graph.txt, which many formats share: the one whose first lines these are, or else CSV."""
    options = upload.options
    with upload.text_path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [line for line in map(str.strip, file.read(1 << 20).splitlines()) if line]
    data = [line for line in lines if line[0] not in "#%"][:2]
    if not data or _FOR_CSV & options.model_dump(exclude_defaults=True).keys():
        return "csv"
    if lines[0].lower().startswith("%%matrixmarket"):
        return "mtx"
    if re.match(r'\{\s*"', lines[0]):
        return "jsonl"
    commented = data[0] != lines[0]
    if options.kind == "graph":
        return "edgelist" if commented or re.match(r"\d+\s+\d+|[^,;|\t]*$", data[0]) else "csv"
    counted = re.fullmatch(r"\d+ (\d+)", lines[0])
    if counted and len(lines[:2][-1].split()) == int(counted[1]) + 1 > 2:
        return "word2vec"
    if all(re.match(r"(?![-+]?\d*\.\d)\S+( -?\d\.\d[-\de]*){2}( |$)", line) for line in lines[:2]):
        return "word2vec"
    has_columns = options.model_dump(exclude_defaults=True).keys() & (_OWN_OPTIONS["csv"] - _OWN_OPTIONS["lines"])
    if extension == "txt" and not has_columns and _are_texts(lines[:20]):
        return "lines"
    edge = r"\d+\s+\d+(\s+\S+){0,2}" if commented else r"\d+ \d+( \{.*)?"
    return "edgelist" if options.kind is None and all(re.fullmatch(edge, line) for line in data) else "csv"


def _are_texts(lines: list[str]) -> bool:
    """Whether the lines are mostly words, with no one word above sentences, and no mark divides most of them alike."""
    words = [line[:1000].split() for line in lines]
    n_words, n_numbers = sum(map(len, words)), sum(not re.search(r"[^\W\deE]", word) for word in chain(*words))
    is_sentence = bool(re.search(r"[?.!。？]$", lines[0]))
    has_header = len(words[0]) == 1 and not is_sentence and n_words > 3 * len(lines)
    marks = "\t" if is_sentence else "\t,;|"
    n_alike = max(sum(0 < line.count(mark) == lines[-1].count(mark) for line in lines) for mark in marks)
    return 4 * n_numbers <= n_words and not has_header and 3 * n_alike <= 2 * len(lines)
