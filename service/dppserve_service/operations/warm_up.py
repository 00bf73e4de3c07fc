"""Runs every compiled loop once, so that no request has to compile or load one."""

import gc
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba.core import event

from dppserve.graphs import compile_solvers
from dppserve.laws import compile_sampling
from dppserve.runtime import cache_folders
from dppserve_service.base.limits import GIB, cores, memory_bytes
from dppserve_service.base.settings import Settings
from dppserve_service.datasets.changes import compile_datasets
from dppserve_service.disk.files import try_lock
from dppserve_service.operations.context import Context, open_context
from dppserve_service.operations.table import OPERATIONS, Operation
from dppserve_service.schemas.parsing import compile_parsing

logger = logging.getLogger("dppserve")

Step = Callable[[], object]

_HELPER_BYTES = GIB  # Of the machine's memory, for each process that compiles.


def warm_up(on_compiling: Callable[[], None] = lambda: None, n_workers: int = 1, niceness: int = 0) -> bool:
    """Load every loop, and return True if no step failed.

    If the cache lacks one, `on_compiling` is called, and this process's share of the machine fills the cache first,
    at a priority lower by `niceness`.
    """
    with _steps() as groups:
        steps = [step for group in groups.values() for step in group]
        try:
            with event.install_listener("numba:compile", _RefuseToCompile()):
                return _run_all(steps)
        except _NotCached:
            on_compiling()
        if os.access(cache_folders()[-1], os.W_OK):
            n_helpers = min(max(1, cores() // n_workers), memory_bytes() // _HELPER_BYTES // n_workers)
            _run_helpers(min(n_helpers, len(groups) // 2), niceness)
        return _run_all(steps)


class _NotCached(BaseException):
    """Not an `Exception`, so that neither Numba nor a step catches it."""


class _RefuseToCompile(event.Listener):
    def on_start(self, _: object) -> None:
        raise _NotCached

    def on_end(self, _: object) -> None: ...


@contextmanager
def _steps() -> Iterator[dict[str, list[Step]]]:
    """The examples of the operations that store nothing, and OTHER_STEPS, in groups that have loops in common."""
    with (
        tempfile.TemporaryDirectory(prefix="dppserve-") as folder,
        # These settings ignore the environment: no Redis, no cluster, and no limit that an example could meet.
        open_context(Settings.model_construct(data_dir=Path(folder))) as context,
    ):
        # Re-ranking and sampling take the longest, so they start first, side by side.
        groups: dict[str, list[Step]] = {"rerank": []} | {step.__name__: [step] for step in OTHER_STEPS}
        for operation in OPERATIONS:
            # The call under /v2 would fetch the text model, and has no loops of its own.
            if not operation.writes and "{" not in operation.path and operation.path.startswith("/v1/"):
                groups.setdefault(operation.path.split("/")[2], []).extend(
                    partial(_run, context, operation, body)
                    for example in operation.examples
                    if "dataset" not in example
                    for body in in_both_precisions(example)
                )
        yield groups


def _run_all(steps: list[Step]) -> bool:
    succeeded = True
    for step in steps:
        try:
            step()
        except Exception:
            logger.exception("A step of the warm-up failed.")
            succeeded = False
    return succeeded


def _run_helpers(count: int, niceness: int) -> None:
    """Numba compiles one loop at a time in a process. What a helper fails at is tried again, and logged, here."""
    command = [sys.executable, "-P", "-m", __name__, str(niceness)]
    with ExitStack() as opened:
        start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)
        for helper in [opened.enter_context(start()) for _ in range(count)]:
            helper.wait()


def _help(niceness: int) -> None:
    """Compile each group that no other process has taken."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.nice(niceness)
    gc.set_threshold(100_000)
    with _steps() as groups, ExitStack() as taken:
        for name, steps in groups.items():
            if try_lock(taken.enter_context((cache_folders()[-1] / f"{name}.lock").open("wb"))):
                _run_all(steps)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # Nothing is written to this pipe, but it closes.
    os._exit(1)


def in_both_precisions(example: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`example` with numbers that float32 holds exactly, and with numbers that it does not."""
    field = next((name for name in ("features", "kernel_matrix") if name in example), None)
    if field is None:
        yield example
        return
    single = np.array(example[field], np.float32).astype(np.float64)
    for values in (single, single * (1 + 2.0**-40)):
        yield example | {field: values.tolist()}


OTHER_STEPS: list[Callable[[], None]] = [compile_sampling, compile_solvers, compile_datasets, compile_parsing]


def _run(context: Context, operation: Operation, body: dict[str, Any]) -> None:
    operation.plan(context, operation.request_model.model_validate_json(json.dumps(body))).run()


if __name__ == "__main__":
    _help(int(sys.argv[1]))
