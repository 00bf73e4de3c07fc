"""Rows that come after a table was stored, in upserts and queries. They are read as that table was."""

from dataclasses import replace
from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.kernels import TableRow, query_of_numbers
from dppserve.runtime import Floats
from dppserve.tables import Encoding, Feature, batch_of, listed
from dppserve.text import TextModel
from dppserve_service.datasets.content import CELL, Content, narrowed
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.texts import Texts
from dppserve_service.ingest.items import Beside
from dppserve_service.process.text_model import require_same_model


def content_of_rows(dataset: Dataset, rows: list[dict[str, Any]], ids: list[str] | None, model: TextModel) -> Content:
    """Whole items from records with the columns of the dataset's file. `ids`, if given, stand in for its ids."""
    if name := (dataset.encoding or {}).get("text_model"):
        require_same_model(model, name)
    values, known = narrowed(_encoding(dataset).read(batch_of(rows)[0], model)), (dataset.reading or {})["rows"]
    names = known["beside"] | ({} if ids is None else {"ids": "\0ids"})
    if "ids" not in names or (ids is not None and len(ids) != len(rows)):
        raise InvalidInputError("Items to upsert need ids, one a row.")
    # A cell that is only kept to be shown may be left out.
    blank = {name: None for key, name in names.items() if key.startswith(CELL)}
    batch = batch_of([blank | row | ({"\0ids": ids[place]} if ids else {}) for place, row in enumerate(rows)])[0]
    if lacking := sorted(set(names.values()) - set(batch.names)):
        raise InvalidInputError(f"The rows lack the columns {listed(lacking)}. For a missing label, send null.")
    columns = {key: batch.names.index(name) for key, name in names.items()}
    return Beside(columns, known["tag_separator"]).content(batch, values)


def content_of_numbers(dataset: Dataset, sent: Content) -> Content:
    """Items that came with features rather than as rows: in the dataset's units, and with blanks for its kept cells."""
    blanks = {CELL + name: Texts.of([""] * sent.n_items, name) for name in dataset.names(CELL)}
    values = sent.numbers["values"]
    values = narrowed(_encoding(dataset).read_numbers(values) if _was_changed(dataset) else values)
    return replace(sent, numbers=sent.numbers | {"values": values}, texts=sent.texts | blanks)


def read_query(dataset: Dataset, numbers: list[float] | None, row: dict[str, Any] | None) -> Floats | TableRow:
    """A query's `numbers` or `row` as features. A text is not embedded here, where its time has not been priced."""
    if row is None:
        return query_of_numbers(_encoding(dataset), numbers or ()) if _was_changed(dataset) else np.array(numbers)
    if numbers is not None or "text_model" in (dataset.encoding or {}):
        raise InvalidInputError("query_row goes in place of query. For a dataset of texts, send query_text.")
    return TableRow(_encoding(dataset).read(batch_of([row])[0], TextModel())[0])


def _was_changed(dataset: Dataset) -> bool:
    return "table" in (dataset.encoding or {}) and bool((dataset.reading or {}).get("rows"))


def _encoding(dataset: Dataset) -> Encoding:
    if not (known := (dataset.reading or {}).get("rows")):
        raise InvalidInputError("The dataset was not first stored from a table, so it takes features rather than rows.")
    features = [Feature(**feature) for feature in known["features"]]
    return replace(Encoding(**(dataset.encoding or {}).get("table", {"features": []})), features=features)
