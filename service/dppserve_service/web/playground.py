"""The playground's static files. They hold no data, so they need no key."""

from pathlib import Path

from fastapi import APIRouter, Response

from dppserve_service.base.errors import NotFoundError

router = APIRouter(include_in_schema=False)

_FOLDER = Path(__file__).parents[1] / "playground"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = {
    path.relative_to(_FOLDER).as_posix(): path for path in _FOLDER.rglob("*") if path.suffix in (".css", ".js", ".svg")
}
_HEADERS = {
    # With Trusted Types required and no policy allowed, the browser refuses to read any string as HTML.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


@router.get("/")
def page() -> Response:
    return _file(_FOLDER / "index.html")


@router.get("/playground/{name:path}")
def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise NotFoundError(f"The playground has no file {name!r}; its page is at /.")
    return _file(_ASSETS[name])


def _file(path: Path) -> Response:
    return Response(path.read_bytes(), media_type=_MEDIA_TYPES[path.suffix], headers=_HEADERS)
