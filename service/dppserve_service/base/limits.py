"""The settings that bound what a request may cost. `GET /v1/info` publishes them all."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from dppserve_service.base import machine

MIB = 1 << 20
GIB = 1 << 30

_Amount = Annotated[int, Field(ge=0, json_schema_extra={"format": "int64"})]
_Positive = Annotated[int, Field(ge=1, json_schema_extra={"format": "int64"})]
_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False, json_schema_extra={"format": "double"})]


class Limits(BaseModel):
    model_config = ConfigDict(defer_build=True)

    max_body_bytes: _Positive = Field(256 * MIB, description="Largest JSON body.")
    max_upload_bytes: _Positive = Field(16 * GIB, description="Largest uploaded file.")
    max_decompressed_bytes: _Positive = Field(64 * GIB, description="Most that an uploaded file may unpack to.")
    max_disk_bytes: _Positive = Field(256 * GIB, description="Disk space for datasets.")
    max_nodes: _Positive = Field(50_000_000, description="Most nodes in a graph.")
    max_samples: _Positive = Field(100_000, description="Largest `n_samples`.")
    max_request_seconds: _Seconds = Field(300, description="Deadline of a plain request, its time in a queue included.")
    memory_budget_bytes: _Positive = Field(
        default_factory=lambda: machine.memory_bytes() // 2,
        description="Memory for the work in progress in one worker. Default: the workers share half the machine's.",
    )
    memory_cache_bytes: _Amount = Field(
        default_factory=lambda: machine.memory_bytes() // 4,
        description="Memory for one worker's cached results. Default: the workers share a quarter of the machine's.",
    )
    disk_cache_bytes: _Amount = Field(32 * GIB, description="Disk space for cached results.")
    max_redis_entry_bytes: _Amount = Field(256 * MIB, description="Largest cached result that is shared in Redis.")
    max_quick_wait_seconds: _Seconds = Field(5, description="Longest that a quick request waits for its turn.")
    max_quick_queue: _Positive = Field(256, description="Quick requests that may wait in one worker.")
    max_heavy_queue: _Positive = Field(64, description="Heavy requests that may wait in one worker.")
    keep_versions: _Amount = Field(3, description="Replaced versions that a name keeps.")
    max_job_seconds: _Seconds = Field(86_400, description="Longest that a job may run.")
    max_queued_jobs: _Amount = Field(1000, description="Unfinished jobs in the data folder.")
    max_job_bytes: _Positive = Field(16 * GIB, description="Disk space for the requests and results of jobs.")
    keep_job_seconds: _Seconds = Field(86_400, description="How long a finished job is kept.")
