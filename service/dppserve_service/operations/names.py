"""Pointing names at datasets, and changing the items behind a name."""

from typing import Any

from dppserve.errors import InvalidInputError
from dppserve.runtime import Cost
from dppserve_service.datasets.changes import Change
from dppserve_service.datasets.content import CELL
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.names import Pointer
from dppserve_service.operations.context import ServerContext
from dppserve_service.operations.datasets import info, writing_cost
from dppserve_service.operations.plan import Plan
from dppserve_service.operations.source import columns_alone, inline_content
from dppserve_service.process.text_model import require_same_model, text_model
from dppserve_service.schemas.names import ChangeRequest, NameRequest
from dppserve_service.schemas.source import ItemFields

_CELL_SECONDS, _CELL_BYTES = 2e-6, 1000


def plan_point(context: ServerContext, request: NameRequest, name: str) -> Plan:
    """Point `name` at a dataset."""
    return Plan(
        writing_cost(),
        lambda: _name_info(context, name, context.store.point(name, request.dataset, request.if_dataset)),
    )


def plan_change(context: ServerContext, request: ChangeRequest, name: str) -> Plan:
    """Upsert and remove items, and move `name` to the version that this makes."""
    sent, removals = _upserts(context, request), request.remove or []
    if sent is None and not request.rows and not removals:
        raise InvalidInputError("The change is empty. Send ids with features to upsert, or remove, or both.")

    def change_of(parent: Dataset) -> Change:
        if request.texts is not None and parent.n_items:
            require_same_model(text_model(context.settings), (parent.encoding or {}).get("text_model"))
        if not request.rows and (sent is None or not sent.dimension or not (parent.encoding or parent.names(CELL))):
            return Change(sent, removals)
        from dppserve_service.ingest import new_rows  # Arrow is slow to load.

        if sent is not None:
            return Change(Dataset(new_rows.content_of_numbers(parent, sent.content)), removals)
        content = new_rows.content_of_rows(parent, request.rows or [], request.ids, text_model(context.settings))
        return Change(Dataset(content), removals)

    def run() -> dict[str, Any]:
        manifest, version = context.store.change(name, change_of, request.if_dataset)
        counts = {"n_added": version.n_added, "n_replaced": version.n_replaced, "n_removed": version.n_removed}
        notes = []
        if version.absent:
            notes.append(f"{len(version.absent)} of the ids to remove were not there, such as {version.absent[:5]}.")
        if version.blocks is None:
            notes.append("The catalogue was already like this, so no new version was made.")
        return info(manifest) | counts | {"name": name, "dataset": manifest.id, "notes": notes}

    n_cells = sum(map(len, request.rows or ()))
    reading = Cost(_CELL_SECONDS * n_cells, _CELL_BYTES * n_cells)
    return Plan(reading + writing_cost(sent.content if sent else None), run)


def describe(context: ServerContext, name: str) -> dict[str, Any]:
    return _name_info(context, name, context.store.pointer(name))


def describe_all(context: ServerContext) -> dict[str, Any]:
    context.store.require_readable()
    return {"names": [_name_info(context, name, pointer) for name, pointer in context.store.names.all().items()]}


def _upserts(context: ServerContext, request: ChangeRequest) -> Dataset | None:
    given = [field for field in ItemFields.model_fields if getattr(request, field) is not None]
    if request.rows is not None and (others := [field for field in given if field != "ids"]):
        raise InvalidInputError(f"rows are whole items, so {others[0]} must be one of their columns or be left out.")
    if request.rows is not None or not given:
        return None
    if request.ids is None:
        raise InvalidInputError("Items to upsert need ids, one a row.")
    if {"features", "features_base64", "texts"} & set(given):
        upserts = Dataset(inline_content(context, request))
    elif request.ids and not (request.quality or request.attributes or request.tags or request.target_columns):
        raise InvalidInputError("ids came with nothing to upsert. Send features, or the columns to change.")
    else:
        upserts = Dataset(columns_alone(request))
    return upserts if upserts.n_items else None


def _name_info(context: ServerContext, name: str, pointer: Pointer) -> dict[str, Any]:
    kept = [version for version in pointer.replaced if context.store.exists(version)]
    return {"name": name, "dataset": pointer.dataset, "previous_versions": kept}
