"""The calls without a JSON body, which FastAPI serves: uploads, reading and deleting what is stored, and health."""

import os
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import IO, Annotated, Any

import orjson
from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic.warnings import UnsupportedFieldAttributeWarning
from starlette.concurrency import run_in_threadpool

from dppserve_service.base.errors import NotReadyError
from dppserve_service.base.limits import MIB, Limits
from dppserve_service.base.metrics import exposition
from dppserve_service.operations import datasets, jobs, names
from dppserve_service.operations.context import ServerContext
from dppserve_service.operations.table import JOB_SUBMISSIONS, JobSubmission
from dppserve_service.schemas.datasets import DatasetInfo, DatasetPage, UploadedDataset
from dppserve_service.schemas.files import UploadOptions
from dppserve_service.schemas.jobs import Job
from dppserve_service.schemas.names import NameInfo, NameList
from dppserve_service.schemas.service import Health, Info
from dppserve_service.web.access import needs_key
from dppserve_service.web.bodies import upload_stream

# FastAPI causes this warning, and hides it only for models that are built at once.
warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)

router = APIRouter()
_delete = partial(router.delete, status_code=204)


async def _context(request: Request) -> ServerContext:
    return request.app.state.context


ContextDep = Annotated[ServerContext, Depends(_context)]

_FILE = {"schema": {"type": "string", "format": "binary"}, "example": "id,x,y\ntea,1,0\nmate,0.9,0.1\ncake,0,1\n"}
_VERSION = version("dppserve")


@router.post(
    "/v1/datasets/upload",
    operation_id="uploadDataset",
    summary="Store a table, vectors or a graph from a file, sent as the raw body",
    status_code=201,
    response_model=UploadedDataset,
    openapi_extra={"requestBody": {"required": True, "content": {"application/octet-stream": _FILE}}},
)
async def upload(context: ContextDep, request: Request, options: Annotated[UploadOptions, Query()]) -> dict[str, Any]:
    exchange = request.scope["exchange"]
    work = partial(datasets.upload, context, *upload_stream(exchange, context.settings), options)
    return await run_in_threadpool(request.app.state.dispatcher.run_upload, exchange, work)


@router.get("/v1/datasets", operation_id="listDatasets", summary="List datasets", response_model=DatasetPage)
def list_datasets(
    context: ContextDep,
    after: Annotated[str, Query(description="The `next` of the page before.")] = "",
    limit: Annotated[int, Query(ge=1, le=1000, description="Page size.", json_schema_extra={"format": "int64"})] = 100,
) -> dict[str, Any]:
    return datasets.page(context, after, limit)


@router.get("/v1/datasets/{id}", operation_id="getDataset", summary="Describe a dataset", response_model=DatasetInfo)
def get_dataset(context: ContextDep, id: str) -> dict[str, Any]:
    return datasets.describe(context, id)


@_delete("/v1/datasets/{id}", operation_id="deleteDataset", summary="Delete a dataset and its caches")
def delete_dataset(context: ContextDep, id: str) -> None:
    datasets.delete(context, id)


@router.get("/v1/names", operation_id="listNames", summary="List names", response_model=NameList)
def list_names(context: ContextDep) -> dict[str, Any]:
    return names.describe_all(context)


@router.get("/v1/names/{name}", operation_id="getName", summary="Where a name points", response_model=NameInfo)
def get_name(context: ContextDep, name: str) -> dict[str, Any]:
    return names.describe(context, name)


@_delete("/v1/names/{name}", operation_id="deleteName", summary="Delete a name and its replaced versions")
def delete_name(context: ContextDep, name: str) -> None:
    context.store.unname(name)


@router.get("/v1/jobs/{id}", operation_id="getJob", summary="A job's progress, result or error", response_model=Job)
def get_job(context: ContextDep, id: str) -> Response:
    return _job_answer(context, id, None)


@_delete("/v1/jobs/{id}", operation_id="deleteJob", summary="Cancel a job, or remove one that has ended")
def delete_job(context: ContextDep, id: str) -> None:
    jobs.delete(context, id)


def _add_typed_reader(submission: JobSubmission) -> None:
    """Generated clients get a job's result with the type of its call's answer."""
    call = submission.call.path

    @router.get(
        "/v1/jobs/{id}" + call.removeprefix("/v1").replace("/{id}", ""),
        operation_id=f"get{submission.operation_id.removeprefix('submit')}Job",
        summary=f"A job of {call}, with its result typed",
        response_model=submission.answer_model,
    )
    def get_typed_job(context: ContextDep, id: str) -> Response:
        return _job_answer(context, id, call)


for _submission in JOB_SUBMISSIONS:
    _add_typed_reader(_submission)


def _job_answer(context: ServerContext, job_id: str, call: str | None) -> Response:
    """A result may be large, so it goes from its file to the client without being parsed."""
    fields, result = jobs.describe(context, job_id, call)
    if result is None:
        return Response(orjson.dumps(fields), media_type="application/json")
    opening = orjson.dumps(fields).removesuffix(b"null}")  # `result` is the last field.
    length = len(opening) + os.fstat(result.fileno()).st_size + 1
    return StreamingResponse(_around(opening, result), 200, {"content-length": str(length)}, "application/json")


def _around(opening: bytes, result: IO[bytes]) -> Iterator[bytes]:
    with result:
        yield opening
        yield from iter(partial(result.read, MIB), b"")
        yield b"}"


@router.get("/healthz", operation_id="health", summary="Whether the process lives")
async def health() -> Health:
    return Health(status="ok")


@router.get("/readyz", operation_id="ready", summary="Whether compiled code is warm")
async def ready(request: Request) -> Health:
    if request.state.server.lame_duck:
        raise NotReadyError("The server is shutting down. It serves requests until drain_seconds have passed.")
    if not request.app.state.dispatcher.ready:
        raise NotReadyError("Compiled code is not warm yet. Requests sent now are answered, but slowly.")
    if reason := request.app.state.context.store.unready():
        raise NotReadyError(reason)
    return Health(status="ok")


@router.get("/v1/info", operation_id="info", summary="The version and every limit")
async def info(context: ContextDep) -> Info:
    limits = Limits(**context.settings.model_dump(include=set(Limits.model_fields)))
    return Info(version=_VERSION, needs_key=needs_key(context.settings), limits=limits)


@router.get("/metrics", include_in_schema=False)
def metrics() -> Response:
    return Response(exposition(), media_type="text/plain; version=0.0.4")
