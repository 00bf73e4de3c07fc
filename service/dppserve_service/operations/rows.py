"""Giving chosen items back as rows of a table."""

from itertools import pairwise
from typing import Any

import numpy as np

from dppserve.errors import InvalidInputError
from dppserve.runtime import Cost
from dppserve_service.datasets.content import ATTRIBUTE, CELL, TAG, TARGET
from dppserve_service.operations.context import Context
from dppserve_service.operations.plan import Plan
from dppserve_service.schemas.rows import RowsRequest

_CELL_SECONDS, _CELL_BYTES = 3e-7, 100
_BYTE_SECONDS = 5e-9


def plan(context: Context, request: RowsRequest) -> Plan:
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
        return {"columns": [name for name, _ in columns], "rows": list(zip(*(own for _, own in columns), strict=True))}

    texts = [column for part in dataset.parts or [dataset] for column in part.content.texts.values()]
    n_cells = len(rows) * (len(dataset.content.texts) + len(dataset.content.numbers))
    n_bytes = len(rows) * sum(len(column.text) for column in texts) / max(dataset.n_items, 1)
    return Plan(Cost(n_cells * _CELL_SECONDS + n_bytes * _BYTE_SECONDS, n_cells * _CELL_BYTES + 3 * n_bytes), run)
