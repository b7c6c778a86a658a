"""This process on its machine: its share of cores and memory, also in a container or a job."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


def cores() -> int:
    """Return how many cores this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min([allowed, *(math.ceil(quota / period) for quota, period in quotas)])


def half_the_cores() -> int:
    """Return half of the cores, at most 8. The learner takes one half, and actors, writers and Redis the other."""
    return max(1, min(8, cores() // 2))


def cache_folder() -> Path:
    """Return the folder for what apex can make again."""
    home = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises for a user that has none)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "apex")


def free_memory() -> int:
    """Return the bytes that are free, or the limit of this process's cgroup if that is lower."""
    limits = _limits("", "memory.max") + _limits("memory", "memory.limit_in_bytes")
    return min([int(psutil.virtual_memory().available), *(limit for (limit,) in limits)])


def _limits(controller: str, *files: str) -> list[list[int]]:
    """Read these files' numbers for each cgroup that sets a limit, from this process's own up to the root."""
    group = _own_group(controller)
    limits = []
    for level in (group, *group.parents):
        words = [word for file in files for word in _read(_CGROUPS / controller / level / file).split()]
        if words and all(word.isdigit() for word in words):  # No limit is "max" or -1.
            limits.append([int(word) for word in words])
    return limits


def _own_group(controller: str) -> Path:
    """Return this process's cgroup. Version 1 has a tree per controller, and version 2 has one, with no name."""
    for line in _read(_MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            return Path(path.lstrip("/"))
    return Path()


def _read(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
