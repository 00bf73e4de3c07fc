"""A table with one item a row. It is written as raw rows first, and again only if its encoding changes them."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from dppserve import tables
from dppserve.errors import InvalidInputError
from dppserve.runtime import BLOCK_BYTES, Floats
from dppserve.tables import Batch, Choices, Column, Encoding, Feature, RawReader, Roles
from dppserve_service.datasets import content
from dppserve_service.datasets.content import ATTRIBUTE, CELL, TAG, TARGET, Content, Kind
from dppserve_service.datasets.ids import DuplicateIdError
from dppserve_service.datasets.part import read_part, write_part
from dppserve_service.datasets.texts import Texts
from dppserve_service.ingest.edges import ends_of
from dppserve_service.ingest.table import Table, as_texts, shown
from dppserve_service.ingest.upload import Upload
from dppserve_service.process.text_model import text_model
from dppserve_service.schemas.files import FileOptions
from dppserve_service.schemas.source import MAX_NAMED_COLUMNS

_MOST_KEPT_COLUMNS = 200


@dataclass(frozen=True)
class Beside:
    """The columns that are stored beside the features: for each key of a `Content`, a column's position."""

    columns: dict[str, int]
    tag_separator: str

    def having(self, *prefixes: str) -> list[int]:
        return [column for key, column in self.columns.items() if key.startswith(prefixes)]

    def content(self, batch: Batch, values: Floats, kind: Kind = "features") -> Content:
        numbers, texts = {"values": values}, {}
        for key, position in self.columns.items():
            column = batch[position]
            if key.startswith((TARGET, "quality")):
                numbers[key] = column.finite_numbers(non_negative=key == "quality")
            elif key.startswith(TAG):
                texts[key] = _tags(column, self.tag_separator)
            else:
                cells = column.ids() if key == "ids" else shown(column) if key.startswith(CELL) else column.strings()
                texts[key] = as_texts(cells, column.name)
        return Content(kind, len(values), numbers, texts)


def write_items(table: Table) -> Path:
    """The table's items as a part."""
    options, head = table.upload.options, table.head
    named = _named_columns(head, options)
    sent = options.model_dump(include={"columns", "ignore_columns", "category_columns", "text_column", "id_column"})
    taken, matrix = {head.names[column] for column in named.values()}, options.kind not in (None, "features")
    choices = Choices(**sent, taken=list(taken), indexes=table.indexes, matrix=matrix)
    try:
        return _write(table, choices, named)
    except DuplicateIdError:
        if options.id_column is not None:
            raise
    return _write(table, replace(choices, guess_ids=False), named)


def _named_columns(head: Batch, options: FileOptions) -> dict[str, int]:
    """What the options store beside the features, as for `Beside`."""
    named: dict[str, int] = {}
    lists = {TARGET: options.target_columns, ATTRIBUTE: options.attribute_columns, TAG: options.tag_columns}
    for prefix, wanted in lists.items():
        if len(columns := head.positions(wanted)) > MAX_NAMED_COLUMNS:
            raise InvalidInputError(f"A dataset may have {MAX_NAMED_COLUMNS} each of attributes, tags and targets.")
        named |= {prefix + head.names[column]: column for column in columns}
    content.require_distinct(*([name for name in head.names if prefix + name in named] for prefix in (ATTRIBUTE, TAG)))
    quality = head.at_most_one(options.quality_column, "quality_column")
    return named | ({"quality": quality[0]} if quality else {})


def _write(table: Table, choices: Choices, named: dict[str, int]) -> Path:
    upload, options, findings, names = table.upload, table.upload.options, table.upload.findings, table.names
    roles = tables.roles_of(table.head, choices)
    if not options.columns:
        table.require_header([column for column, own in roles.features.items() if own.kind in ("number", "vector")])
    _check_kind(table.head, roles, upload)
    beside = Beside(_with_found_columns(named, names, roles, options.keep_rows), options.tag_separator)
    reader = RawReader(roles.features, "refuse" if choices.matrix else options.gaps, text_model(upload.settings))
    part = write_part(upload.scratch, _raw_blocks(table, reader, beside))
    findings.notes += roles.notes
    part, encoding = _encoded(part, reader, False if choices.matrix else options.standardize, upload)
    findings.columns = [feature.name for feature in encoding.features]
    findings.reading = encoding.account(names, roles)
    for key, column in named.items():
        if column not in (*roles.features, *roles.ids):
            findings.reading[column]["role"] = key.partition(":")[0]
    findings.for_new_rows = {
        "features": [asdict(feature) for feature in encoding.features],
        "beside": {key: names[column] for key, column in beside.columns.items()},
        "tag_separator": options.tag_separator,
    }
    return part


def _with_found_columns(named: dict[str, int], names: list[str], roles: Roles, keep_rows: bool) -> dict[str, int]:
    """`named`, with the ids and labels that the rule found as far as there is room, and any cells to keep."""
    columns, counts = named | ({"ids": roles.ids[0]} if roles.ids else {}), Counter(names)
    for prefix, found in [(ATTRIBUTE, roles.labels), (TAG, roles.tags)]:
        room = MAX_NAMED_COLUMNS - sum(key.startswith(prefix) for key in named)
        usable = [own for own in found if counts[names[own]] == 1 and TAG + names[own] not in named and names[own]]
        columns |= {prefix + names[column]: column for column in usable[:room]}
    if keep_rows:
        vectors = {column for column, own in roles.features.items() if own.kind == "vector" or own.in_vector}
        kept = [column for column, name in enumerate(names) if column not in vectors and (name or column in roles.ids)]
        columns |= {f"{CELL}{column:05}:{names[column]}": column for column in kept[:_MOST_KEPT_COLUMNS]}
    return columns


def _check_kind(head: Batch, roles: Roles, upload: Upload) -> None:
    """Point out a table that looks like a matrix or an edge list, and a matrix whose columns are out of order."""
    kind, names = upload.options.kind, [head.names[column] for column in roles.features]
    if kind is None and not upload.options.columns and len(names) < 10 and ends_of(head.names):
        upload.note("The columns were read as features. If the rows are edges, send kind=graph.")
    if not roles.ids or kind == "features" or len(names) < len(head):
        return
    ids = head[roles.ids[0]].strings().to_pylist()
    in_order, numeric = ids == names[: len(ids)], all(own.kind == "number" for own in roles.features.values())
    if kind is None and len(ids) > 1 and in_order and numeric:
        first, second = (head[column].strings() for column in list(roles.features)[:2])
        if first[1] == second[0]:
            raise InvalidInputError(
                "The rows and columns have the same labels, as those of a matrix do. Send kind=kernel_matrix "
                "if it holds similarities, or kind=features to compare its rows."
            )
    if kind is not None and set(ids) <= set(names) and not in_order:
        raise InvalidInputError("The matrix has its columns in another order than its rows; sort both alike.")


def _raw_blocks(table: Table, reader: RawReader, beside: Beside) -> Iterator[Content]:
    options, kind, ids = table.upload.options, table.upload.options.kind or "features", beside.having("ids")
    numbers = [column for column, own in reader.features.items() if own.kind == "number"]
    numbers += beside.having(TARGET, "quality")
    has_text = any(own.kind == "text" for own in reader.features.values())
    n_items, totals = 0, 0
    for batch in table.read(numbers, ids, beside.having(ATTRIBUTE, TAG), [0, *reader.features, *beside.having(CELL)]):
        if ids and options.id_column is None and batch[ids[0]].has_blank():
            raise DuplicateIdError("A blank rules out a guessed column of ids, as a repeat does.")
        values = reader.read(batch)
        for column in beside.having(ATTRIBUTE):
            if batch.columns[column].null_count and column not in reader.features:
                table.upload.note(f"The nulls in column {batch.names[column]!r} were stored as empty strings.")
        if options.format in ("csv", "xlsx"):
            totals = _summed(batch, {0, *ids}, values[:, :3], totals)
        n_items += len(values)
        block = beside.content(batch, values, kind)
        yield replace(block, encoding={"text_model": reader.model.name}) if has_text else block
    content.require_shape(kind, (n_items, values.shape[1]))


@np.errstate(over="ignore", invalid="ignore")
def _summed(batch: Batch, labels: set[int], values: Floats, totals: Any) -> Any:
    """`totals` with these `values` added. Refuses a sheet's closing row: it is called a total, and sums those above."""
    totals = totals + np.nansum(values, axis=0, dtype=np.float64)
    is_sum = (np.isclose(2 * values[-1], totals, rtol=1e-3, atol=0) & (values[-1] != 0)).any()
    for column in labels if is_sum else ():
        if re.search(r"\b(totals?|sum)\b", label := str(batch.columns[column][-1])[:50], re.IGNORECASE):
            batch[column].refuse(-1, f"is {label!r}, a sum of the rows above it; remove that row.")
    return totals


def write_standardized(part: Path, upload: Upload) -> Path:
    """An array's `part` with mean 0 and standard deviation 1 in each column."""
    feature = Feature("vector", "vector", width=read_part(part, verify=False).dimension)
    return _encoded(part, RawReader({0: feature}, "flag", text_model(upload.settings)), True, upload)[0]


def _encoded(part: Path, reader: RawReader, standardize: bool | None, upload: Upload) -> tuple[Path, Encoding]:
    raw = read_part(part, verify=False)
    encoding, notes = tables.fit(reader, raw.values, standardize)
    upload.findings.notes += notes
    if encoding.plain:
        return part, encoding
    if standardize:
        upload.findings.means, upload.findings.scales = encoding.means, encoding.scales
    # This goes into the dataset's id, which the names of the columns must not change.
    table = asdict(encoding) | {"features": [feature.levels for feature in encoding.features if not feature.width]}
    transform = encoding.transform(reader.codes.values())

    def blocks() -> Iterator[Content]:
        step = max(1, BLOCK_BYTES // (8 * encoding.dimension + 64))
        for start in range(0, raw.n_items, step):
            rows = np.arange(start, min(start + step, raw.n_items))
            numbers = {key: column[start : start + step] for key, column in raw.content.numbers.items()}
            numbers["values"] = transform(numbers["values"])
            texts = {key: raw.texts(key, rows) for key in raw.content.texts}
            yield Content(raw.kind, len(rows), numbers, texts, (raw.content.encoding or {}) | {"table": table})

    part.unlink()
    return write_part(upload.scratch, blocks()), encoding


def _tags(column: Column, separator: str) -> Texts:
    """The tags of each row, from lists or from text. A blank is no tag."""
    if tables.is_list(column.cells.type):
        lists, words = column.cells, column.strings(column.cells.flatten())
    else:
        lists = pc.split_pattern(column.strings(), separator)
        words = pc.utf8_trim_whitespace(lists.flatten())
    filled = np.asarray(pc.binary_length(words)) > 0
    rows = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    return as_texts(words.filter(filled), column.name).grouped(np.bincount(rows[filled], minlength=len(lists)))
