"""The real server, with operations whose cost and duration a test chooses: `start_server(module="tests.probe")`."""

import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from threadpoolctl import threadpool_info

from dppserve.runtime.blocks import report
from dppserve.runtime.cost import Cost, workspace_budget
from dppserve_service.base.waiting import leave_event_loop, on_event_loop, wait_for_storage
from dppserve_service.cli import main
from dppserve_service.operations import table, warm_up
from dppserve_service.operations.plan import Plan
from dppserve_service.schemas.base import Model, NSamples
from dppserve_service.web import protocol


class Work(Model):
    seconds: float = 0
    bytes: float = 0
    n_samples: NSamples = 1
    sleep: float = 0
    touch: Path | None = None
    until: Path | None = None
    reports: bool = True
    waits: bool = False
    finds_seconds: float = 0
    finds_bytes: float = 0
    shared: str | None = None
    answer_bytes: int = 0
    stores: bool = False
    fails: bool = False
    padding: str = ""


class Done(Model):
    on_event_loop: bool
    thread: str
    starts: int
    process: int
    text: list[str]
    blas_threads: list[int]


@dataclass(frozen=True)
class _Shared:
    answer: tuple


def plan(context, request):
    starts = []
    if request.stores:
        wait_for_storage()

    def run():
        starts.append(1)
        if request.shared:
            data = SimpleNamespace(id="probe", stored=False)
            shared, _ = context.cache.fetch(data, request.shared, _Shared, lambda: _Shared(tuple(work().items())))
            return dict(shared.answer)
        return work()

    def work():
        if request.waits:
            leave_event_loop()
        if request.touch:
            request.touch.touch()
        if request.sleep:
            time.sleep(request.sleep)
        while request.until and not request.until.exists():
            time.sleep(0.01)
            if request.reports:
                report("waiting", 0, 1)
        workspace_budget("Find less.").spend("A late step", request.finds_seconds, request.finds_bytes)
        if request.fails:
            raise KeyError("an inner detail")
        threads = [library["num_threads"] for library in threadpool_info()] if request.waits else []
        return {
            "on_event_loop": on_event_loop(),
            "thread": threading.current_thread().name.partition("_")[0],
            "starts": len(starts),
            "process": os.getpid(),
            "blas_threads": tuple(threads),
            "text": ["x" * 997] * (request.answer_bytes // 1000),
        }

    return Plan(Cost(request.seconds, request.bytes), run, advice="Try a smaller probe.")


# The table looks for a call's code in these two folders. With the other calls gone, the server starts sooner.
for folder in ("operations", "schemas"):
    sys.modules[f"dppserve_service.{folder}.probe"] = sys.modules[__name__]
_CODE = table.Code("probe", "plan", "Work", "Done")
table.OPERATIONS[:] = [
    table.Operation("/v1/work", "work", "Work", _CODE),
    table.Operation("/v1/write", "write", "Write", _CODE, writes=True),
]
table.JOB_SUBMISSIONS[:] = [table.JobSubmission.of(table.OPERATIONS[0])]
warm_up.OTHER_STEPS.clear()
protocol.SILENCE_SECONDS = float(os.environ.get("DPPSERVE_SILENCE_SECONDS", protocol.SILENCE_SECONDS))

if __name__ == "__main__":
    main()
