"""Names and changes."""

from typing import Annotated, Any

from fastapi import APIRouter, Path

from dppserve_service.operations import names
from dppserve_service.routing import ContextDep, Operation
from dppserve_service.schemas.names import ChangeAnswer, ChangeRequest, NameInfo, NameList, NameRequest

OPERATIONS = [
    Operation(
        "/v1/names/{name}",
        "setName",
        "Point a name at a dataset",
        NameRequest,
        NameInfo,
        names.plan_point,
        method="PUT",
        writes=True,
    ),
    Operation(
        "/v1/names/{name}/changes",
        "changeItems",
        "Upsert and remove items, and move the name to the new version",
        ChangeRequest,
        ChangeAnswer,
        names.plan_change,
        writes=True,
    ),
]

router = APIRouter()

_Name = Annotated[str, Path(description="A name such as `catalog`.")]


@router.get("/v1/names", operation_id="listNames", summary="List names", response_model=NameList)
def describe_all(context: ContextDep) -> dict[str, Any]:
    return names.describe_all(context)


@router.get("/v1/names/{name}", operation_id="getName", summary="Where a name points", response_model=NameInfo)
def describe(context: ContextDep, name: _Name) -> dict[str, Any]:
    return names.describe(context, name)


@router.delete(
    "/v1/names/{name}", operation_id="deleteName", summary="Delete a name and its replaced versions", status_code=204
)
def delete(context: ContextDep, name: _Name) -> None:
    names.delete(context, name)
