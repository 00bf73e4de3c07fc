"""A table with one item a row."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve_service.datasets.content import ATTRIBUTE, TAG, TARGET, Content, require_distinct, require_shape
from dppserve_service.ingest.table import (
    Batch,
    NumberReader,
    Table,
    as_texts,
    id_column,
    number_column,
    positions,
    strings,
    tag_column,
)
from dppserve_service.ingest.upload import Upload
from dppserve_service.schemas.files import FileOptions
from dppserve_service.schemas.source import MAX_NAMED_COLUMNS


@dataclass(frozen=True)
class Roles:
    """Positions of columns. `ids` and `quality` have one at most."""

    values: list[int]
    ids: list[int]
    quality: list[int]
    targets: list[int]
    attributes: list[int]
    tags: list[int]

    @classmethod
    def of(cls, table: Table, options: FileOptions) -> "Roles":
        ids, quality = (
            [] if name is None else positions(table, [name]) for name in (options.id_column, options.quality_column)
        )
        named = [
            positions(table, names)
            for names in (options.target_columns, options.attribute_columns, options.tag_columns)
        ]
        if len(ids) > 1 or len(quality) > 1:
            raise InvalidInputError("id_column and quality_column each name one column.")
        if max(map(len, named)) > MAX_NAMED_COLUMNS:
            raise InvalidInputError(f"A dataset may have {MAX_NAMED_COLUMNS} each of attributes, tags and targets.")
        taken = {column for columns in (ids, quality, *named) for column in columns}
        values = positions(table, options.columns) or table.default_columns(taken)
        if not values:
            raise InvalidInputError(f"No column is left for the numbers; name them in columns.{table.hint}")
        return cls(values, ids, quality, *named)


def item_blocks(table: Table, upload: Upload) -> Iterator[Content]:
    """The table's items, a batch at a time."""
    options, names, roles = upload.options, table.names, Roles.of(table, upload.options)
    require_distinct([names[column] for column in roles.attributes], [names[column] for column in roles.tags])
    upload.findings.columns = [names[column] for column in roles.values]
    for name in [] if options.columns else upload.findings.columns:
        if name.lower() in ("id", "index") or name.lower().endswith("_id"):
            upload.findings.note(f"Column {name!r} was read as a feature. If it holds ids, name it in id_column.")
    if not options.columns and {"source", "target"} <= {name.lower() for name in upload.findings.columns}:
        upload.findings.note("Columns source and target were read as numbers. If they are edges, send kind=graph.")
    reader, n_items, dimension, total = NumberReader(roles.values), 0, 0, 0.0
    batches = table.batches(roles.values + roles.quality + roles.targets, roles.ids, roles.attributes + roles.tags)
    for batch in batches:
        values = reader.read(batch)
        numbers = {"values": values} | {
            TARGET + names[column]: number_column(batch, column) for column in roles.targets
        }
        texts = {TAG + names[column]: tag_column(batch, column, options.tag_separator) for column in roles.tags}
        for column in roles.quality:
            numbers["quality"] = number_column(batch, column, non_negative=True)
        for column in roles.ids:
            texts["ids"] = as_texts(id_column(batch, column), names[column])
        for column in roles.attributes:
            if batch.columns[column].null_count:
                upload.findings.note(f"The nulls in column {names[column]!r} were stored as empty strings.")
            texts[ATTRIBUTE + names[column]] = as_texts(strings(batch, column, batch.columns[column]), names[column])
        if roles.ids and options.format == "csv":
            with np.errstate(over="ignore", invalid="ignore"):
                total += float(values[:, 0].sum())
            _refuse_totals(batch, roles.ids[0], float(values[-1, 0]), total)
        n_items, dimension = n_items + len(values), values.shape[1]
        yield Content(options.kind, len(values), numbers, texts)
    require_shape(options.kind, (n_items, dimension))


def _refuse_totals(batch: Batch, ids: int, last: float, total: float) -> None:
    """A spreadsheet's closing row is no item: it is called a total, and its first number is the sum of those above."""
    label = batch.columns[ids][-1].as_py()
    if re.search(r"\b(totals?|sum)\b", label, re.IGNORECASE) and last and math.isclose(2 * last, total, rel_tol=1e-3):
        batch.refuse(
            len(batch.columns[ids]) - 1, ids, f"is {label[:50]!r}, a sum of the rows above it; remove that row."
        )
