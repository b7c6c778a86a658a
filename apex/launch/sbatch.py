"""The options with which a run is submitted to Slurm."""

import re
from collections.abc import Mapping

from apex.errors import UsageError

_SECONDS_TO_SAVE = 300
"""How long before its time limit a job stops. A short job keeps a quarter of its time instead."""
_SIZES = {"cpus-per-task", "cpus-per-gpu", "mincpus", "exclusive", "oversubscribe"}
_MEMORY = {"mem", "mem-per-cpu", "mem-per-gpu"}
_OURS = {"array", "chdir", "clusters", "error", "ntasks", "ntasks-per-node", "open-mode", "output", "wait", "wrap"}


def sbatch_options(given: Mapping[str, object]) -> dict[str, object]:
    """Complete the user's options of sbatch. A job that names no size takes whole nodes."""
    options = {name.replace("_", "-").lstrip("-"): value for name, value in given.items()}
    for name, value in options.items():
        if name in _OURS:
            raise UsageError(f"apex sets sbatch's --{name} itself: leave it out")
        if not re.fullmatch(r"[a-z][a-z-]+", name) or "\n" in str(value):
            raise UsageError(f"{name!r} is not a long option of sbatch with one value, such as nodes=2")
    margin = min(_SECONDS_TO_SAVE, _seconds_of(str(options["time"])) // 4) if "time" in options else _SECONDS_TO_SAVE
    defaults: dict[str, object] = {"job-name": "apex", "export": "ALL", "signal": f"B:USR2@{margin}"}
    defaults |= {"ntasks-per-node": 1, "requeue": True, "no-kill": True}
    if not _SIZES & options.keys():
        defaults["exclusive"] = True
    if (defaults | options).get("exclusive") and not _MEMORY & options.keys():
        defaults["mem"] = 0
    return {name: value for name, value in (defaults | options).items() if value is not False}


def _seconds_of(limit: str) -> int:
    """Read a time as sbatch does: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        raise UsageError(f"time={limit} is not one of Slurm's times: write it like 90 (minutes), 4:00:00 or 2-12")
    days, _, clock = limit.rpartition("-")
    numbers = [int(number) for number in clock.split(":")]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False))
