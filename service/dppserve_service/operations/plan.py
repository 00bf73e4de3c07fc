"""Work that is priced before it is done."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import orjson

from dppserve.errors import BeyondLimitsError
from dppserve.runtime.cost import Cost
from dppserve_service.base.errors import NeedsJobError
from dppserve_service.base.settings import Settings

# Work priced above this is heavy: it has threads of its own, at a lower priority.
QUICK_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class Plan:
    """`run()` gives the answer as a dict, which may hold NumPy arrays and dataclasses.

    `run` may be started twice: on the event loop, and again in a thread if it turns out that it has to wait.
    `advice` ends the refusal of a plan that is beyond the limits, and says what would fit.
    """

    cost: Cost
    run: Callable[[], dict[str, Any]]
    advice: str = ""


def to_json(answer: dict[str, Any]) -> bytes:
    """orjson writes C-ordered arrays itself, and asks `default` about other layouts."""
    return orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY, default=lambda array: array.tolist())


def choose_seed(seed: int | None) -> int:
    """The caller's seed, or a fresh one below 2^53, which JavaScript reads whole."""
    return secrets.randbits(53) if seed is None else seed


def require_memory(settings: Settings, plan: Plan) -> None:
    """Refuse a plan that cannot fit in the memory budget even when it runs alone."""
    if plan.cost.bytes > settings.memory_budget_bytes:
        raise BeyondLimitsError(
            f"This needs about {_rounded(plan.cost.bytes)} bytes of memory, but the limit is "
            f"{settings.memory_budget_bytes:,} (memory_budget_bytes). "
            f"{plan.advice or 'Send less data or ask for less.'}"
        )


def require_time(settings: Settings, plan: Plan) -> None:
    """Refuse a plan that is too long for a plain request."""
    if plan.cost.seconds > settings.max_request_seconds:
        raise NeedsJobError(
            f"This needs about {_rounded(plan.cost.seconds)} seconds, but a plain request may take "
            f"{settings.max_request_seconds:g} (max_request_seconds). Submit it as a job, under /v1/jobs. "
            f"{plan.advice}".strip()
        )


def require_samples(settings: Settings, n_samples: int) -> None:
    """Refuse more samples than one request may ask for."""
    if n_samples > settings.max_samples:
        raise BeyondLimitsError(
            f"n_samples is {n_samples:,}, but the limit is {settings.max_samples:,} (max_samples). "
            "Make several requests with different seeds."
        )


def _rounded(estimate: float) -> str:
    return f"{estimate:,.0f}" if estimate < 1e15 else f"{min(estimate, 1e300):.1e}"
