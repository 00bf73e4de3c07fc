"""Errors as RFC 9457 problem documents. The one table of statuses is here."""

import errno
import logging
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

from dppserve.errors import BeyondLimitsError, DppError, InvalidInputError
from dppserve_service.base import errors

MEDIA_TYPE = "application/problem+json"

STATUSES: dict[type[DppError], int] = {
    errors.ClientGoneError: 400,
    errors.UnauthorizedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.DamagedDataError: 409,
    errors.TooLargeError: 413,
    InvalidInputError: 422,
    BeyondLimitsError: 422,
    errors.DeadlineError: 422,
    errors.OverloadedError: 429,
    errors.NotReadyError: 503,
    errors.StorageFullError: 507,
    DppError: 422,
}

_FAULTS_SHOWN = 5
_LONGEST_DETAIL = 2000

logger = logging.getLogger("dppserve")


def problem(status: int, code: str, detail: str) -> dict[str, Any]:
    """A problem document. Details quote the caller's text, so they are cut short and made valid UTF-8."""
    if len(detail) > _LONGEST_DETAIL:
        detail = f"{detail[: _LONGEST_DETAIL // 2]} ... {detail[-_LONGEST_DETAIL // 2 :]}"
    detail = detail.encode(errors="backslashreplace").decode()
    return {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail}


def problem_of(error: Exception) -> dict[str, Any]:
    """The problem document for any error. One that was not raised on purpose is logged, and is a 500."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = errors.StorageFullError("The data folder's disk is full. Delete datasets or add space.")
    elif isinstance(error, MemoryError):
        error = BeyondLimitsError("The machine has too little free memory for this. Send less data or ask for less.")
    if isinstance(error, DppError):
        return problem(next(STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES), error.code, str(error))
    logger.error("Unexpected error", exc_info=error)
    return problem(500, "internal_error", "A fault in dppserve. The server's log has the cause.")


def invalid_input(faults: Iterable[Mapping[str, Any]]) -> InvalidInputError:
    """One error that names the place and cause of pydantic's first few `faults`, without echoing the input."""
    listed = list(faults)
    if listed[0]["type"] == "json_invalid":
        return errors.MalformedJsonError(f"The body is not usable JSON: {listed[0]['ctx']['error']}.")
    sentences = [_sentence(fault) for fault in listed[:_FAULTS_SHOWN]]
    if len(listed) > _FAULTS_SHOWN:
        sentences.append("More faults follow these.")
    return InvalidInputError(" ".join(sentences))


def _sentence(fault: Mapping[str, Any]) -> str:
    location = fault["loc"]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")
    if len(location) == 3 and isinstance(location[1], int) and isinstance(location[2], int):
        place += f" (row {location[1]}, column {location[2]})"
    if fault["type"] == "extra_forbidden":
        return f"{place} is not a field of this call; /docs lists its fields."
    if fault["type"] == "missing":
        return f"{place} is required."
    message = fault["msg"].removeprefix("Value error, ").rstrip(".")
    if not place:
        return f"{message}." if fault["type"] == "value_error" else f"The body: {message}."
    return f"{place}: {message}."
