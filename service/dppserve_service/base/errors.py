"""Errors that only a service has. Like the core's, they carry a stable `code` and no HTTP status."""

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
    """Compiled code is still being loaded."""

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


class StorageFullError(DppError):
    """The disk, or the share of it that `max_disk_bytes` allows, is full."""

    code = "storage_full"
