"""This process on its machine: its share of cores and memory, also in a container or a job."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")
_CORES_VARIABLES = ("PYTHON_CPU_COUNT", "SLURM_CPUS_ON_NODE")
"""Ray never enforces the cores that it grants, and Slurm need not."""


def cores() -> int:
    """Return how many cores this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits("", "cpu.max") + _limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    granted = [int(count) for name in _CORES_VARIABLES if (count := os.environ.get(name, "")).isdigit()]
    return max(1, min([allowed, *granted, *(math.ceil(quota / period) for quota, period in quotas)]))


def half_the_cores() -> int:
    """Return half of the cores, at most 8. The learner takes one half, and actors, writers and Redis the other."""
    return max(1, min(8, cores() // 2))


def cache_folder() -> Path:
    """Return the folder for what apex can make again."""
    home = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises for a user that has none)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "apex")


def free_memory() -> int:
    """Return the bytes that are free on the machine, or under the limit of this process's cgroup if those are fewer."""
    rooms = [int(psutil.virtual_memory().available)]
    for controller, file, in_use in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
        for folder in _levels(controller):
            limit = _read(folder / file).strip()
            usage = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            if limit.isdigit():
                rooms.append(max(0, int(limit) - int(usage.get(in_use, 0))))
    return min(rooms)


def family_of(pid: int) -> list[psutil.Process]:
    """Return a process and all its descendants, or nothing if it is gone."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def private_memory(processes: Iterable[psutil.Process]) -> int:
    """Return the bytes that these processes share with no other."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_full_info().uss
    return total


def _limits(controller: str, *files: str) -> list[list[int]]:
    """Read these files' numbers for each cgroup that sets a limit."""
    limits = []
    for folder in _levels(controller):
        words = [word for file in files for word in _read(folder / file).split()]
        if words and all(word.isdigit() for word in words):  # No limit is "max" or -1.
            limits.append([int(word) for word in words])
    return limits


def _levels(controller: str) -> list[Path]:
    """Return the folders of the cgroups that hold this process, from its own up to the root."""
    group = _own_group(controller)
    return [_CGROUPS / controller / level for level in (group, *group.parents)]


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
