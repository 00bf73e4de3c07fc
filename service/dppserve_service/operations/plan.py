"""Work that is priced before it is done."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from pydantic import BaseModel

from dppserve.errors import BeyondLimitsError
from dppserve.runtime import Cost, workspace_budget
from dppserve_service.base.errors import NeedsJobError
from dppserve_service.base.settings import Settings

_PIECE_BYTES = 256 << 10


@dataclass(slots=True)
class Plan:
    """`run()` gives the answer as a dict, which may hold NumPy arrays and dataclasses.

    `run` is started again, in another lane, if it has to wait or announces more than `cost`; but not one that writes.
    `advice` ends the refusal of a plan that is beyond the limits, and says what would fit.
    """

    cost: Cost
    run: Callable[[], dict[str, Any]]
    advice: str = ""


#: Takes a context, a request and any path parameters.
Planner = Callable[..., Plan]


def answer_cost(n_items: float, id_bytes: float) -> Cost:
    """Of building and writing an answer that names `n_items` items in all, whose ids are `id_bytes` long on average."""
    return Cost(n_items * (1e-7 + 2e-9 * id_bytes), n_items * (80 + 2 * id_bytes))


def dump(value: Any) -> bytes:
    """`value` as JSON, in one step."""
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY, default=_plain)


def sent_fields(model: BaseModel) -> dict[str, Any]:
    return {name: getattr(model, name) for name in model.model_fields_set}


def _plain(value: Any) -> Any:
    """What orjson cannot write itself: a model, or an array that is not C-ordered."""
    return sent_fields(value) if isinstance(value, BaseModel) else value.tolist()


def json_pieces(answer: dict[str, Any]) -> list[bytes]:
    """An answer of any size as JSON. Other threads can run between pieces, and the bytes count as the work's memory.

    A long `answer` is emptied.
    """
    budget = workspace_budget("Ask for fewer items or samples, or use shorter ids.")
    pieces, piece, n_bytes = [], bytearray(), 0
    for text in _texts(answer):
        piece += text
        if len(piece) >= _PIECE_BYTES:
            budget.require("The answer", n_bytes=(n_bytes := n_bytes + len(piece)))
            pieces.append(bytes(piece))
            piece.clear()
    # Freeing millions of ids in one step would hold up other threads too.
    while pieces and answer:
        if isinstance(rest := answer.popitem()[1], list):
            rest = rest.copy()  # The list itself may be in a cache.
            while rest:
                del rest[-1000:]
    return [*pieces, bytes(piece)]


def to_json(answer: dict[str, Any]) -> bytes:
    return b"".join(json_pieces(answer))


def _texts(value: Any) -> Iterator[bytes]:
    """Short texts that join to `dump(value)`. A list goes in slices, which double while they fall short of a piece."""
    value = sent_fields(value) if isinstance(value, BaseModel) else value
    if isinstance(value, dict) and value:
        for number, (key, member) in enumerate(value.items()):
            yield (b"," if number else b"{") + dump(key) + b":"
            yield from _texts(member)
        yield b"}"
    elif (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)) and len(value):
        start, step = 0, 1
        while start < len(value):
            yield b"," if start else b"["
            n_bytes = 0
            for text in _texts(value[start]) if step == 1 else [dump(value[start : start + step])[1:-1]]:
                n_bytes += len(text)
                yield text
            start, step = start + step, 2 * step if n_bytes < _PIECE_BYTES else max(1, step // 2)
        yield b"]"
    else:
        yield dump(value)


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


def require_limits(settings: Settings, plan: Plan, writes: bool = False) -> None:
    """Refuse a plan that is too large or too long for a plain request. One that `writes` cannot be a job."""
    require_memory(settings, plan)
    if plan.cost.seconds > settings.max_request_seconds:
        cause = (
            f"This needs about {_rounded(plan.cost.seconds)} seconds, but a plain request may take "
            f"{settings.max_request_seconds:g} (max_request_seconds)."
        )
        if writes:
            raise BeyondLimitsError(
                f"{cause} Send the items as a file to /v1/datasets/upload; or store some, give them a name, and add "
                "the others in batches through /v1/names/{name}/changes."
            )
        raise NeedsJobError(f"{cause} Submit it as a job, under /v1/jobs. {plan.advice}".strip())


def require_samples(settings: Settings, n_samples: int) -> None:
    """Refuse more samples than one request may ask for."""
    if n_samples > settings.max_samples:
        raise BeyondLimitsError(
            f"n_samples is {n_samples:,}, but the limit is {settings.max_samples:,} (max_samples). "
            "Make several requests with different seeds."
        )


def _rounded(estimate: float) -> str:
    return f"{estimate:,.0f}" if estimate < 1e15 else f"{min(estimate, 1e300):.1e}"
