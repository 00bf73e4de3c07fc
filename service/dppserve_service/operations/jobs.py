"""Submitting, watching and cancelling jobs."""

import time
from datetime import UTC, datetime
from typing import IO, Any

import numpy as np
from pydantic import BaseModel

from dppserve.errors import BeyondLimitsError
from dppserve_service.base.errors import NotFoundError
from dppserve_service.base.metrics import JOBS
from dppserve_service.jobs.job import RESULT, Job, Outcome, Submission
from dppserve_service.operations.context import ServerContext
from dppserve_service.operations.datasets import writing_cost
from dppserve_service.operations.plan import Plan, Planner, choose_seed, json_pieces, require_memory, sent_fields


def plan_submit(call: str, plan: Planner, context: ServerContext, request: BaseModel, **parameters: str) -> Plan:
    """Queue `call`, with its seed and its dataset's version fixed. What its `plan` would refuse is refused now."""
    fields, pinned = vars(request), dict[str, Any]()
    if "seed" in fields:
        pinned["seed"] = choose_seed(fields["seed"])
    dataset_id = None
    if "id" in parameters:
        dataset_id = parameters["id"] = context.store.resolve(parameters["id"])
    elif fields.get("dataset") is not None:
        dataset_id = pinned["dataset"] = context.store.resolve(fields["dataset"])
    checked_plan(context, plan, request := request.model_copy(update=pinned), parameters)

    def run() -> dict[str, Any]:
        matrix = next((name for name, value in fields.items() if isinstance(value, np.ndarray)), None)
        submission = Submission(call, parameters, pinned.get("seed"), time.time(), matrix, {})
        rest = request.model_copy(update={matrix: [[0.0]]} if matrix else None)
        try:
            body = json_pieces(sent_fields(rest))
        except TypeError:  # An integer beyond 64 bits.
            body = [rest.model_dump_json(exclude_unset=True).encode()]
        job = context.jobs.add(dataset_id, submission, body, fields[matrix] if matrix else None)
        return _described(context, job, submission, None, None)

    return Plan(writing_cost(), run)


def checked_plan(context: ServerContext, plan: Planner, request: BaseModel, parameters: dict[str, str]) -> Plan:
    """The plan of a job, if it is within a job's limits."""
    planned, limit = plan(context, request, **parameters), context.settings.max_job_seconds
    require_memory(context.settings, planned)
    if planned.cost.seconds > limit:
        raise BeyondLimitsError(
            f"This needs about {min(planned.cost.seconds, 1e300):,.3g} seconds, but a job may take {limit:g} "
            f"(max_job_seconds). {planned.advice or 'Ask for less.'}"
        )
    return planned


def describe(context: ServerContext, job_id: str, call: str | None = None) -> tuple[dict[str, Any], IO[bytes] | None]:
    """A job's fields, and the open file that holds its `result` if it has one. With `call`, only a job of that call."""
    job = context.jobs.find(job_id)
    submission, progress, outcome = job.submission(), job.progress(), job.outcome()
    if call not in (None, submission.call):
        raise NotFoundError(f"Job {job_id} is a call of {submission.call}, not {call}. GET /v1/jobs/{job_id} reads it.")
    result = job.open(RESULT, outcome.digest) if outcome and outcome.digest else None
    return _described(context, job, submission, progress, outcome), result


def delete(context: ServerContext, job_id: str) -> None:
    """Cancel a job that has not ended; remove one that has."""
    job = context.jobs.find(job_id)
    try:
        cancelled = context.jobs.end(job, Outcome("cancelled", time.time()))
    except OSError:  # On a full disk, removing it is the only way to stop it.
        cancelled = False
    JOBS.labels("cancelled").inc(cancelled)
    if not cancelled:
        context.jobs.remove(job)
        context.store.expire()


def _described(
    context: ServerContext, job: Job, submission: Submission, progress: dict[str, Any] | None, outcome: Outcome | None
) -> dict[str, Any]:
    return {
        "id": job.id,
        "call": submission.call,
        "status": outcome.status if outcome else "running" if progress else "queued",
        "dataset": job.dataset,
        "seed": submission.seed,
        "progress": None if outcome else progress,
        "submitted_at": _rfc_3339(submission.submitted_at),
        "finished_at": outcome and _rfc_3339(outcome.finished_at),
        "expires_at": outcome and _rfc_3339(outcome.finished_at + context.settings.keep_job_seconds),
        "error": outcome and outcome.error,
        "result": None,
    }


def _rfc_3339(moment: float) -> str:
    latest = datetime(9999, 1, 1, tzinfo=UTC).timestamp()
    return datetime.fromtimestamp(min(moment, latest), UTC).isoformat(timespec="milliseconds")
