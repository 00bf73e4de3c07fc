"""The errors that only a service has, and the one table that turns any error into an RFC 9457 problem document."""

import errno
import logging
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

from dppserve.errors import BeyondLimitsError, DppError, InvalidInputError


class MalformedJsonError(InvalidInputError):
    """The body is not JSON, or is nested too deeply."""

    code = "malformed_json"


class UnauthorizedError(DppError):
    """The call needs a key, and none or a wrong one was sent."""

    code = "unauthorized"


class ForbiddenError(DppError):
    """The key, host or origin may not make this call."""

    code = "forbidden"


class NotFoundError(DppError):
    """No dataset, name or job is known by that id."""

    code = "not_found"


class ConflictError(DppError):
    """The change would break something else that is stored."""

    code = "conflict"


class TooLargeError(DppError):
    """A body or file is larger than a limit."""

    code = "too_large"


class UnsupportedEncodingError(DppError):
    """The body is compressed in a way that the service does not read."""

    code = "unsupported_encoding"


class OverloadedError(DppError):
    """A queue is full. The same request can succeed later."""

    code = "overloaded"


class NeedsJobError(BeyondLimitsError):
    """The work is too long for a plain request, but may run as a job."""

    code = "needs_job"


class DeadlineError(DppError):
    """The work ran past `max_request_seconds`."""

    code = "deadline_exceeded"

    @classmethod
    def after(cls, seconds: float) -> "DeadlineError":
        return cls(
            f"This was stopped after {seconds:g} seconds (max_request_seconds). "
            "Submit it as a job, under /v1/jobs, or ask for less."
        )


class NotReadyError(DppError):
    """The server is starting or shutting down."""

    code = "not_ready"


class ClientGoneError(DppError):
    """The client stopped sending, or left before its answer."""

    code = "client_gone"


class DamagedDataError(DppError):
    """A stored dataset no longer matches its checksums."""

    code = "damaged_dataset"


class DamagedJobError(DamagedDataError):
    """A job's files no longer match their checksums."""

    code = "damaged_job"


class JobInterruptedError(DppError):
    """A server died each time that it ran the job."""

    code = "job_interrupted"


class StorageUnavailableError(DppError):
    """The bucket does not answer, or the data folder is gone or read-only. The same request can succeed later."""

    code = "storage_unavailable"


class StorageFullError(DppError):
    """The disk, or the share of it that `max_disk_bytes` allows, is full."""

    code = "storage_full"


MEDIA_TYPE = "application/problem+json"

STATUSES: dict[type[DppError], int] = {
    ClientGoneError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    DamagedDataError: 409,
    TooLargeError: 413,
    UnsupportedEncodingError: 415,
    InvalidInputError: 422,
    BeyondLimitsError: 422,
    DeadlineError: 422,
    OverloadedError: 429,
    NotReadyError: 503,
    StorageUnavailableError: 503,
    StorageFullError: 507,
    DppError: 422,
}

#: Where a field's type is a union of ways to read the same thing, these label them. Only the long way's faults count.
SHORTCUT, LONG_WAY = "\0shortcut", "\0long way"

_KINDS = {type(None): "null", bool: "a boolean", str: "a string", list: "a list", dict: "an object"}
_FAULTS_SHOWN = 5
_LONGEST_DETAIL = 2000


def problem(status: int, code: str, detail: str) -> dict[str, Any]:
    """A problem document. Details quote the caller's text, so they are cut short and made valid UTF-8."""
    if len(detail) > _LONGEST_DETAIL:
        detail = f"{detail[: _LONGEST_DETAIL // 2]} ... {detail[-_LONGEST_DETAIL // 2 :]}"
    detail = detail.encode(errors="backslashreplace").decode()
    return {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail}


def problem_of(error: Exception) -> dict[str, Any]:
    """The problem document for any error. One that was not raised on purpose is logged, and is a 500."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        error = StorageFullError("The data folder's disk is full. Delete datasets or add space.")
    elif isinstance(error, MemoryError):
        error = BeyondLimitsError("The machine has too little free memory for this. Send less data or ask for less.")
    if isinstance(error, DppError):
        return problem(next(STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES), error.code, str(error))
    logging.getLogger("dppserve").error("Unexpected error", exc_info=error)
    return problem(500, "internal_error", "A fault in dppserve. The server's log has the cause.")


def invalid_input(faults: Iterable[Mapping[str, Any]]) -> InvalidInputError:
    """One error that names the place and cause of pydantic's first few `faults`, without echoing the input."""
    listed = [fault for fault in faults if SHORTCUT not in fault["loc"]]
    if listed[0]["type"] == "json_invalid":
        return MalformedJsonError(f"The body is not usable JSON: {listed[0]['ctx']['error']}.")
    sentences = [_sentence(fault) for fault in listed[:_FAULTS_SHOWN]]
    if len(listed) > _FAULTS_SHOWN:
        sentences.append("More faults follow these.")
    return InvalidInputError(" ".join(sentences))


def _sentence(fault: Mapping[str, Any]) -> str:
    location = [step for step in fault["loc"] if step != LONG_WAY]
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).removeprefix(".")
    if len(location) == 3 and isinstance(location[1], int) and isinstance(location[2], int):
        place += f" (row {location[1]}, column {location[2]})"
    if fault["type"] == "extra_forbidden":
        return f"{place} is not a field of this call; /docs lists its fields."
    if fault["type"] == "missing":
        return f"{place} is required."
    message = fault["msg"].removeprefix("Value error, ").rstrip(".")
    if fault["type"].endswith("_type") and (kind := _KINDS.get(type(fault["input"]))):
        message += f", not {kind}" + "; /docs lists its fields" * (fault["type"] == "model_type")
    if not place:
        return f"{message}." if fault["type"] == "value_error" else f"The body: {message}."
    return f"{place}: {message}."
