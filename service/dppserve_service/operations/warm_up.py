"""Runs every compiled loop once, so that no request has to compile or load one."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dppserve_service.base.settings import Settings
from dppserve_service.operations.context import Context, open_context
from dppserve_service.routing import Operation, all_operations, route_modules

logger = logging.getLogger("dppserve")


def warm_up() -> bool:
    """Run the examples of the operations that store nothing, and each module's `warm_up`. True if none failed."""
    succeeded = True
    with tempfile.TemporaryDirectory(prefix="dppserve-") as folder, open_context(_defaults(Path(folder))) as context:
        steps: list[Callable[[], object]] = [
            partial(_run, context, operation, body)
            for operation in all_operations()
            if not operation.writes and "{" not in operation.path and not operation.path.startswith("/v1/jobs")
            for example in operation.examples
            for body in in_both_precisions(example)
        ]
        steps += [module.warm_up for module in route_modules() if hasattr(module, "warm_up")]
        for step in steps:
            try:
                step()
            except Exception:
                logger.exception("A step of the warm-up failed.")
                succeeded = False
    return succeeded


def in_both_precisions(example: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`example` with numbers that float32 holds exactly, and with numbers that it does not."""
    field = next((name for name in ("features", "kernel_matrix") if name in example), None)
    if field is None:
        yield example
        return
    single = np.array(example[field], np.float32).astype(np.float64)
    for values in (single, single * (1 + 2.0**-40)):
        yield example | {field: values.tolist()}


def _defaults(folder: Path) -> Settings:
    """Settings that ignore the environment: no Redis, no cluster, and no limit that an example could meet."""
    return Settings.model_construct(data_dir=folder)


def _run(context: Context, operation: Operation, body: dict[str, Any]) -> None:
    operation.plan(context, operation.request_model.model_validate_json(json.dumps(body))).run()
