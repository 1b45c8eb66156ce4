"""How many threads this process can keep running. One too many stalls llama.cpp at every barrier."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def usable_cpus() -> int:
    """The CPUs that the affinity mask and every enclosing container's quota allow."""
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return max(1, min([allowed, *_quotas()]))


def idle_cpus() -> float:
    """How many of this process's CPUs were idle, on average since the last call."""
    loads = psutil.cpu_percent(percpu=True)
    allowed = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(loads))
    return sum(1 - load / 100 for cpu, load in enumerate(loads) if cpu in allowed)


def default_threads() -> int:
    """Two threads on one core share its memory bandwidth, which is what decoding waits for."""
    return min(usable_cpus(), psutil.cpu_count(logical=False) or sys.maxsize)


def _quotas() -> list[int]:
    """Whole CPUs allowed by each cgroup from this process's own up to the root, in either cgroup version."""
    groups = [Path()]
    with suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups += [Path(own.lstrip("/")), *Path(own.lstrip("/")).parents]
    quotas = []
    for group in groups:
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            folder = CGROUP_ROOT / group if len(files) == 1 else CGROUP_ROOT / "cpu" / group
            with suppress(OSError, ValueError):  # No such file, or "max".
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    quotas.append(quota // period)
    return quotas
