"""The number of workers for `workers: auto`."""

import contextlib
import math
import os
from pathlib import Path


def worker_count(
    setting: int | str, cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> int:
    if isinstance(setting, int):
        return setting
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # Rounded down: a worker that is throttled adds its pauses to every request.
    return max(1, math.floor(min([cpus, *_quotas(cgroups, own)])))


def _quotas(cgroups: Path, own: Path) -> list[float]:
    """A limit may be set on this cgroup or on any above it, in version 2 or version 1."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in own.read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {group, *group.parents}
    quotas = []
    for group in groups:
        version_1 = [cgroups / "cpu" / group / name for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        for files in ([cgroups / group / "cpu.max"], version_1):
            with contextlib.suppress(OSError, ValueError):  # "max" is no limit
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    quotas.append(quota / period)
    return quotas
