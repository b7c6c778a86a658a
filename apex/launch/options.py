"""The options of `apex train`, their checks, and the folder and name that they give a run."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from apex.config.sources import Overrides
from apex.core.files import absolute
from apex.errors import UsageError, suggest
from apex.launch.ray import check_ray
from apex.run.folder import RunFolder
from apex.store.address import MAX_NAME_LENGTH, check_name, connection_options
from apex.store.installer import find_server

CLUSTERS = ("ray", "slurm")


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """The options of `apex train`, as the command line and the Python call fill them in."""

    overrides: Overrides
    """The settings that are given, and the modules to import."""
    out: Path | None = None
    demos: tuple[str, ...] = ()
    clip_actions: bool = False
    steer: tuple[str, ...] = ()
    """The attributes and methods of the environments that the run may use."""
    actors: int | None = None
    serial: bool = False
    steps_here: bool = False
    """Whether this process may come to step the environments itself, as in a serial run."""
    url: str | None = None
    """Without one, the run gets a private server."""
    name: str | None = None
    wait: float = math.inf
    save_every: float | None = None
    abandon_replay: bool = False
    on: str | None = None
    """One of `CLUSTERS`, on whose hosts the actors run."""
    on_options: Mapping[str, object] = field(default_factory=dict)
    detach: bool = False
    """Whether to leave a Slurm job to itself once it is submitted."""
    seconds_used: float | None = None
    """For a job that was requeued: how much of the time limit has passed."""


def check_options(options: TrainOptions) -> None:
    """Raise `UsageError` for options that are wrong, or that contradict each other."""
    if options.on not in (None, *CLUSTERS):
        raise UsageError(f"cannot train on {options.on!r}: {suggest(str(options.on), CLUSTERS)}")
    if options.on_options and not options.on:
        raise UsageError("--on-option is for a cluster: add --on ray or --on slurm")
    if options.detach and options.on != "slurm":
        raise UsageError("--detach is for --on slurm")
    if options.on and options.serial:
        raise UsageError(f"a serial run is one process, and cannot be spread with --on {options.on}: leave one out")
    if options.url:
        server = connection_options(options.url)
        if options.on and not (server.get("password") or server.get("ssl_certfile")):
            raise UsageError(
                "a server that a cluster's hosts reach must have a password: put it in APEX_REDIS_URL, "
                "or name no server, and apex starts one"
            )
    else:
        find_server()
    if options.name is not None:
        check_name(options.name)
    if options.on == "ray":
        check_ray(options.on_options)


def take_folder(options: TrainOptions, env_id: str) -> RunFolder:
    """Lock the folder that the options name, or else a new one."""
    folder = RunFolder(options.out or _new_folder(env_id))
    if folder.label() is None:
        folder.check_owner(None, options.name or "")  # Before a private server could take its files for its own.
    if not folder.try_lock("train"):
        raise UsageError(f"another `apex train` is running in {folder.path}: choose another --out")
    return folder


def default_name(folder: RunFolder) -> str:
    label = folder.label()
    return label.name if label else _slug(folder.path.resolve().name)[:MAX_NAME_LENGTH]


def _new_folder(env_id: str) -> Path:
    stem = f"{_slug(env_id)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            absolute(path).mkdir(parents=True)
            break
    return path


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text) or "run"
