"""Health, readiness, limits, metrics and the schema."""

from importlib.metadata import version

import orjson
from fastapi import APIRouter, Request, Response

from dppserve_service.base.errors import NotReadyError
from dppserve_service.base.keys import needs_key
from dppserve_service.base.limits import Limits
from dppserve_service.base.metrics import exposition
from dppserve_service.routing import ContextDep
from dppserve_service.schemas.service import Health, Info
from dppserve_service.web.openapi import openapi

router = APIRouter()

_VERSION = version("dppserve")


@router.get("/healthz", operation_id="health", summary="Whether the process lives")
async def health() -> Health:
    return Health(status="ok")


@router.get("/readyz", operation_id="ready", summary="Whether compiled code is warm")
async def ready(request: Request) -> Health:
    if not request.app.state.ready.is_set():
        raise NotReadyError("Compiled code is not warm yet. Requests sent now wait until it is.")
    return Health(status="ok")


@router.get("/v1/info", operation_id="info", summary="The version and every limit")
async def info(context: ContextDep) -> Info:
    limits = Limits(**context.settings.model_dump(include=set(Limits.model_fields)))
    return Info(version=_VERSION, needs_key=needs_key(context.settings), limits=limits)


@router.get("/metrics", include_in_schema=False)
def metrics() -> Response:
    return Response(exposition(), media_type="text/plain; version=0.0.4")


@router.get("/openapi.json", include_in_schema=False)
def schema() -> Response:
    return Response(orjson.dumps(openapi()), media_type="application/json")
