"""Storing, listing, reading and deleting datasets."""

from bisect import bisect_right
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.runtime import Cost
from dppserve_service.base.errors import DamagedDataError, NotFoundError
from dppserve_service.base.waiting import paced
from dppserve_service.datasets.content import ATTRIBUTE, CELL, TAG, TARGET, Content
from dppserve_service.datasets.mapped import Manifest, no_such_dataset
from dppserve_service.datasets.names import key_of
from dppserve_service.ingest.reading import write_file
from dppserve_service.ingest.upload import MAX_DIMENSION, Findings, Stream, Upload
from dppserve_service.operations.context import Context, ServerContext
from dppserve_service.operations.plan import Plan
from dppserve_service.operations.source import inline_content
from dppserve_service.schemas.datasets import DatasetRequest, RowsRequest
from dppserve_service.schemas.files import UploadOptions

_SYNC_SECONDS = 0.01
_WRITTEN_BYTES_PER_SECOND = 2e8
_CELL_SECONDS, _CELL_BYTES, _BYTE_SECONDS = 3e-7, 100, 5e-9


def plan(context: ServerContext, request: DatasetRequest) -> Plan:
    """Store inline data."""
    content = inline_content(context, request)
    if not content.n_items:
        if content.kind != "features":
            raise InvalidInputError(f"A stored {content.kind} needs at least one item; only features may start empty.")
        if (dimension := request.dimension or 0) > MAX_DIMENSION:
            raise InvalidInputError(f"dimension is {dimension:,}, but a row may have {MAX_DIMENSION:,} numbers.")
        content = replace(content, numbers=content.numbers | {"values": np.empty((0, dimension), np.float32)})
    return Plan(writing_cost(content), lambda: info(context.store.add_blocks([content])))


def upload(context: ServerContext, source: Path | Stream, length: int | None, options: UploadOptions) -> dict[str, Any]:
    """Store a file. It blocks until the file has been read, so call it in a thread."""
    if options.name is not None:
        key_of(options.name)  # A faulty name is refused before the file is read.
    findings = Findings()
    manifest = context.store.add(
        lambda scratch: write_file(Upload(source, length, options, context.settings, scratch, findings))
    )
    if options.name is not None:
        context.store.point(options.name, manifest.id)
    known = ((manifest.reading or {}).get("rows") or {"features": []})["features"]
    if findings.for_new_rows and [feature["name"] for feature in known] != findings.columns:
        findings.note("The same data was stored before under other column names, or none; new rows go by those.")
    told = {name: value for name, value in vars(findings).items() if name != "for_new_rows"}
    return info(manifest) | told | {"filename": options.filename}


def describe(context: ServerContext, reference: str) -> dict[str, Any]:
    """What a dataset holds, once its checksums are known to match."""
    return info(context.store.manifest(context.store.open(reference).id))


def plan_rows(context: Context, request: RowsRequest) -> Plan:
    """Give chosen items back as rows of a table."""
    dataset = context.datasets.open(request.dataset)
    rows = dataset.rows_of(request.ids)
    if len(unknown := np.flatnonzero(rows < 0)):
        raise InvalidInputError(f"No item has the id {request.ids[unknown[0]][:200]!r}.")

    def words(key: str) -> list[str]:
        text, starts = dataset.texts(key, rows)
        whole = text.tobytes()
        return [whole[start:stop].decode()[:-1].replace("\0", "|") for start, stop in pairwise(starts.tolist())]

    def run() -> dict[str, Any]:
        columns = [(name.partition(":")[2], words(CELL + name)) for name in dataset.names(CELL)]
        if not columns:
            columns = [("id", request.ids)]
            columns += [(name, words(sort + name)) for sort in (ATTRIBUTE, TAG) for name in dataset.names(sort)]
            keys = [TARGET + name for name in dataset.names(TARGET)] + ["quality"] * dataset.has_quality
            columns += [(key.removeprefix(TARGET), list(map(str, dataset.numbers(key, rows).tolist()))) for key in keys]
        cells = zip(*(paced(own) for _, own in columns), strict=True)
        return {"columns": [name for name, _ in columns], "rows": list(cells)}

    texts = [column for part in dataset.parts or [dataset] for column in part.content.texts.values()]
    n_cells = len(rows) * (len(dataset.content.texts) + len(dataset.content.numbers))
    n_bytes = len(rows) * sum(len(column.text) for column in texts) / max(dataset.n_items, 1)
    return Plan(Cost(n_cells * _CELL_SECONDS + n_bytes * _BYTE_SECONDS, n_cells * _CELL_BYTES + 3 * n_bytes), run)


def page(context: ServerContext, after: str, limit: int) -> dict[str, Any]:
    """The first `limit` datasets whose ids follow `after`."""
    context.store.require_readable()
    ids = context.store.ids()
    ids = ids[bisect_right(ids, after) :]
    datasets, damaged = [], []
    for dataset_id in ids[:limit]:
        try:
            with suppress(NotFoundError):
                datasets.append(info(context.store.manifest(dataset_id)))
        except DamagedDataError:
            damaged.append(dataset_id)
    return {"datasets": datasets, "damaged": damaged, "next": ids[limit - 1] if len(ids) > limit else None}


def delete(context: ServerContext, reference: str) -> None:
    """Delete a dataset, its jobs and its caches."""
    dataset_id = context.store.resolve(reference)
    if not context.store.delete(dataset_id):
        context.cache.drop(dataset_id)  # An earlier try may have crashed before it reached the cache.
        raise no_such_dataset(dataset_id)


def info(manifest: Manifest) -> dict[str, Any]:
    """The fields of `DatasetInfo`."""
    fields, read = vars(manifest), manifest.reading or {}
    described = {name: value for name, value in fields.items() if name not in ("parts", "encoding")}
    return described | {"filename": read.get("filename"), "reading": read.get("columns")}


def writing_cost(content: Content | None = None) -> Cost:
    n_bytes = sum(array.nbytes for array in content.arrays().values()) if content else 0
    return Cost(_SYNC_SECONDS + n_bytes / _WRITTEN_BYTES_PER_SECOND, 2 * n_bytes)
