"""Runs every compiled loop once, so that no request has to compile or load one."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from dppserve.graphs import compile_solvers
from dppserve.laws import compile_sampling
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.warm_up import warm_up as compile_datasets
from dppserve_service.operations.context import Context, open_context
from dppserve_service.operations.table import OPERATIONS, Operation

logger = logging.getLogger("dppserve")


def warm_up() -> bool:
    """Run the examples of the operations that store nothing, then the loops that those miss. True if none failed."""
    succeeded = True
    with tempfile.TemporaryDirectory(prefix="dppserve-") as folder, open_context(_defaults(Path(folder))) as context:
        steps: list[Callable[[], object]] = [
            partial(_run, context, operation, body)
            for operation in OPERATIONS
            # The call under /v2 would fetch the text model, and has no loops of its own.
            if not operation.writes and "{" not in operation.path and operation.path.startswith("/v1/")
            for example in operation.examples
            if "dataset" not in example
            for body in in_both_precisions(example)
        ]
        for step in [*steps, *OTHER_STEPS]:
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


OTHER_STEPS: list[Callable[[], None]] = [compile_sampling, compile_solvers, compile_datasets]


def _defaults(folder: Path) -> Settings:
    """Settings that ignore the environment: no Redis, no cluster, and no limit that an example could meet."""
    return Settings.model_construct(data_dir=folder)


def _run(context: Context, operation: Operation, body: dict[str, Any]) -> None:
    operation.plan(context, operation.request_model.model_validate_json(json.dumps(body))).run()
