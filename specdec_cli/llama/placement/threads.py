"""How many threads this process can keep running. One too many stalls llama.cpp at every barrier."""

import ctypes
import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
DEVICES = Path("/sys/devices")


def usable_cpus() -> int:
    """The CPUs that the affinity mask and every enclosing container's quota allow."""
    return max(1, min([len(_allowed_cpus()), *_quotas()]))


def idle_cpus() -> float:
    """How many of this process's CPUs were idle, on average since the last call."""
    loads = psutil.cpu_percent(percpu=True)
    allowed = _allowed_cpus()
    return sum(1 - load / 100 for cpu, load in enumerate(loads) if cpu in allowed)


def default_threads() -> int:
    """Two threads on one core share its memory bandwidth, which is what decoding waits for.

    An efficiency core would hold up the others at every barrier.
    """
    return min(usable_cpus(), _performance_cores() or psutil.cpu_count(logical=False) or sys.maxsize)


def _allowed_cpus() -> set[int]:
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    else:  # noqa: RET505  mypy needs the branch, to check each platform's.
        return set(range(os.cpu_count() or 1))


def _performance_cores() -> int:
    """0 unless the chip has two kinds of core, and the system tells them apart."""
    if sys.platform == "darwin":
        count, size = ctypes.c_int32(), ctypes.c_size_t(4)
        name, no_new_value = b"hw.perflevel0.physicalcpu", (None, ctypes.c_size_t())
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), *no_new_value)
        return count.value
    with suppress(OSError, ValueError):
        spans = [span.split("-") for span in (DEVICES / "cpu_core/cpus").read_text().split(",")]
        cpus = {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)} & _allowed_cpus()
        return len({(DEVICES / f"system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text() for cpu in cpus})
    return 0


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
