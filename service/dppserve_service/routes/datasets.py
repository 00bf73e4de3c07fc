"""Datasets."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from starlette.concurrency import run_in_threadpool

from dppserve_service.datasets.warm_up import warm_up
from dppserve_service.operations import datasets
from dppserve_service.routing import ContextDep, Operation
from dppserve_service.schemas.datasets import DatasetInfo, DatasetPage, DatasetRequest, UploadedDataset
from dppserve_service.schemas.files import FileOptions
from dppserve_service.web.body_stream import body_stream

__all__ = ["OPERATIONS", "router", "warm_up"]

OPERATIONS = [
    Operation(
        "/v1/datasets",
        "createDataset",
        "Store inline data",
        DatasetRequest,
        DatasetInfo,
        datasets.plan,
        status=201,
        writes=True,
    )
]

router = APIRouter()

_Reference = Annotated[str, Path(description="A dataset's id or name.")]
_FILE = {"required": True, "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


@router.post(
    "/v1/datasets/upload",
    operation_id="uploadDataset",
    summary="Store an .npy, CSV or Parquet file, sent as the raw body",
    status_code=201,
    response_model=UploadedDataset,
    openapi_extra={"requestBody": _FILE},
)
async def upload(context: ContextDep, request: Request, options: Annotated[FileOptions, Query()]) -> dict[str, Any]:
    async with body_stream(request, context.settings) as body:
        return await run_in_threadpool(datasets.upload, context, body, body.length, options)


@router.get("/v1/datasets", operation_id="listDatasets", summary="List datasets", response_model=DatasetPage)
def page(
    context: ContextDep,
    after: Annotated[str, Query(description="The `next` of the page before.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000, description="Page size.", json_schema_extra={"format": "int64"})] = 100,
) -> dict[str, Any]:
    return datasets.page(context, after, limit)


@router.get("/v1/datasets/{id}", operation_id="getDataset", summary="Describe a dataset", response_model=DatasetInfo)
def describe(context: ContextDep, id: _Reference) -> dict[str, Any]:
    return datasets.describe(context, id)


@router.delete(
    "/v1/datasets/{id}", operation_id="deleteDataset", summary="Delete a dataset and its caches", status_code=204
)
def delete(context: ContextDep, id: _Reference) -> None:
    datasets.delete(context, id)
