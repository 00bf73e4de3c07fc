"""Run one of the service's operations on a file, in this process."""

from contextlib import closing
from pathlib import Path
from typing import Any

import orjson

from dppserve.runtime import sparing_numba
from dppserve_service.base.settings import Settings
from dppserve_service.cli.progress import COMPILING, Report
from dppserve_service.cli.source import SourceFile, naming_flags
from dppserve_service.ingest.reading import read_file
from dppserve_service.operations.context import context_of
from dppserve_service.operations.plan import require_memory, require_samples, to_json
from dppserve_service.operations.table import Operation
from dppserve_service.process.workspaces import Workspaces


def compute(
    operation: Operation, fields: dict[str, Any], source: SourceFile, folder: Path, report: Report
) -> dict[str, Any]:
    """The answer that a server would give, within a job's limits. `folder` is thrown away afterwards."""
    request = operation.request_model.model_validate(fields | {"dataset": "file"})
    settings = Settings(data_dir=folder / "data", disk_cache_bytes=0, redis_url=None, dask_scheduler=None, workers=1)
    require_samples(settings, fields.get("n_samples", 1))
    with (
        sparing_numba(lambda begun: report(COMPILING if begun else "working", 0, 0)),
        closing(Workspaces(settings)) as workspaces,
        workspaces.for_job(report).active(),
    ):
        report("reading", 0, 0)
        with naming_flags():
            dataset, findings = read_file(source.path, source.options, settings)
        source.take_in(vars(findings))
        report("working", 0, 0)
        with context_of(dataset, settings) as context:
            plan = operation.plan(context, request)
            require_memory(settings, plan)
            return orjson.loads(to_json(plan.run()))
