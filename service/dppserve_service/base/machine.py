"""How much memory and how many cores this process may use, in a container or outside one."""

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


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
