"""What a server may use: the machine's memory and cores, in a container or not, and the limits that it is given."""

import math
import os
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

MIB = 1 << 20
GIB = 1 << 30

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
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
        default_factory=lambda: memory_bytes() // 2,
        description="Memory for the work in progress in one worker. Default: the workers share half the machine's.",
    )
    memory_cache_bytes: _Amount = Field(
        default_factory=lambda: memory_bytes() // 4,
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


def memory_bytes(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The machine's memory, or the lowest limit of the control groups above this process."""
    files = [group / "memory.max" for group in _groups(cgroups, membership)]
    files.append(cgroups / "memory" / "memory.limit_in_bytes")
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([total, *(number for file in files for number in _numbers(file))])


def cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores this process may run on, or its control groups' quota if that is lower."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(group / "cpu.max") for group in _groups(cgroups, membership)]
    quotas.append(_numbers(cgroups / "cpu" / "cpu.cfs_quota_us") + _numbers(cgroups / "cpu" / "cpu.cfs_period_us"))
    return min([allowed, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def _groups(cgroups: Path, membership: Path) -> list[Path]:
    own = next((Path(line.removeprefix("0::/")) for line in _words(membership) if line.startswith("0::/")), Path())
    return [cgroups / group for group in (own, *own.parents)]


def _numbers(file: Path) -> list[int]:
    """The numbers in a control file. "max" and "-1", which mean no limit, are left out."""
    return [int(word) for word in _words(file) if word.isdigit()]


def _words(file: Path) -> list[str]:
    try:
        return file.read_text().split()
    except OSError:
        return []
