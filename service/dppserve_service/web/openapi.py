"""The OpenAPI schema. FastAPI writes it, from its own routes and from a stand-in route for each operation."""

import inspect
from functools import cache
from importlib.metadata import version
from typing import Any

import orjson
from fastapi import APIRouter, FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.routing import compile_path

from dppserve_service.base.errors import MEDIA_TYPE
from dppserve_service.operations.table import JOB_SUBMISSIONS, OPERATIONS, Operation
from dppserve_service.schemas.service import Problem
from dppserve_service.web import routes

_PROBLEM = {
    "description": "A problem document, whose `detail` names the cause.",
    "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}

# Request models carry their own examples. These are for a query's parameters, by name, and for a path's, by the part
# of the path before them.
_PARAMETERS = {
    "format": {"example": "csv"},
    "id_column": {"example": "id"},
    "datasets": {"description": "A dataset's id or name.", "example": "catalog"},
    "names": {"description": "A name for a dataset.", "example": "catalog"},
    "jobs": {"description": "The `id` that submitting gave.", "example": "17a3c5e0b2d4f6a8c0ffee0123456789"},
}
# The headings of /docs, each with how its paths start, after the version. The last takes all that is left.
_GROUPS = {
    "Re-ranking": ("rerank",),
    "Choosing and measuring": ("select", "deduplicate", "coreset", "estimate", "column-subset"),
    "Sampling": ("m-dpp", "dpp", "inclusion-probabilities", "log-probability", "kernel"),
    "Data": ("datasets", "names", "rows", "layout"),
    "Graphs": ("graph",),
    "Jobs": ("jobs",),
    "The service": ("",),
}

router = APIRouter(include_in_schema=False)


@router.get("/openapi.json")
def serve_schema(for_docs: bool = False) -> Response:
    return Response(orjson.dumps(_for_docs() if for_docs else openapi()), media_type="application/json")


@router.get("/docs")
def serve_docs() -> Response:
    """Every address on the page is relative, so it also works under a proxy's path prefix."""
    return get_swagger_ui_html(
        openapi_url="openapi.json?for_docs=true",
        title="dppserve",
        swagger_js_url="static-offline-docs/swagger-ui-bundle.js",
        swagger_css_url="static-offline-docs/swagger-ui.css",
        swagger_favicon_url="static-offline-docs/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


@cache
def openapi() -> dict[str, Any]:
    api = FastAPI(
        title="dppserve",
        version=version("dppserve"),
        summary="Diverse subsets from determinantal point processes: sampling, re-ranking, coresets and graphs.",
        separate_input_output_schemas=False,
        responses={"default": _PROBLEM},
    )
    for operation in [*OPERATIONS, *JOB_SUBMISSIONS]:
        api.add_api_route(
            operation.path,
            _stand_in(operation),
            methods=[operation.method],
            status_code=operation.status,
            operation_id=operation.operation_id,
            summary=operation.summary,
            response_model=operation.answer_model,
        )
    api.include_router(routes.router)
    schema = api.openapi()
    schema["components"]["schemas"]["Problem"] = Problem.model_json_schema()
    schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"key": []}, {}]
    for path, calls in schema["paths"].items():
        for parameter in (parameter for call in calls.values() for parameter in call.get("parameters", [])):
            place = path.partition("/{")[0].rpartition("/")[2] if parameter["in"] == "path" else parameter["name"]
            parameter |= _PARAMETERS.get(place, {})
    return schema


def _for_docs() -> dict[str, Any]:
    """The schema with its calls in groups, and beside the page's own address.

    The plain schema has no groups, since generators would spread the calls over a class or module for each.
    """
    paths = {}
    for path, calls in openapi()["paths"].items():
        group = next(name for name, starts in _GROUPS.items() if path.split("/", 2)[-1].startswith(starts))
        paths[path] = {method: call | {"tags": [group]} for method, call in calls.items()}
    return openapi() | {"paths": paths, "tags": [{"name": name} for name in _GROUPS], "servers": [{"url": "./"}]}


def _stand_in(operation: Operation) -> Any:
    """A function with the signature that `operation` would have as a FastAPI route."""

    def endpoint() -> None: ...

    types: dict[str, type] = {**dict.fromkeys(compile_path(operation.path)[2], str), "body": operation.request_model}
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=types[name]) for name in types]
    vars(endpoint)["__signature__"] = inspect.Signature(parameters)
    return endpoint
