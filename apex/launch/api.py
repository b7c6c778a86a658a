"""`apex.train`: the command of that name, as a function."""

import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from apex.agents.registry import BUILT_IN_ENCODERS
from apex.config.settings import Settings, dotted
from apex.config.sources import normalised
from apex.envs.registry import find_spec
from apex.envs.wrappers import BUILT_IN_WRAPPERS
from apex.launch import train as launch
from apex.launch.plan import Request
from apex.launch.signals import Stop
from apex.replay.fields import Array
from apex.report.tables import read_table
from apex.store.errors import ApexError

log = logging.getLogger(__name__)

_KNOWN_PACKAGES = ("gymnasium", "ale_py", "minatar")


@dataclass(frozen=True)
class Results:
    folder: Path
    reason: str
    """Why the run ended."""
    env_steps: int
    learner_steps: int
    mean_return: float | None
    """Of the last 100 episodes."""

    @property
    def episodes(self) -> dict[str, Array]:
        """The numeric columns of episodes.csv."""
        return read_table(self.folder / "episodes.csv")

    @property
    def metrics(self) -> dict[str, Array]:
        """The numeric columns of metrics.csv."""
        return read_table(self.folder / "metrics.csv")


def train(
    env: str | None = None,
    *,
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    stop_at_return: float | None = None,
    time_limit: float | str | None = None,
    seed: int | None = None,
    device: str | None = None,
    out: str | os.PathLike[str] | None = None,
    actors: int | None = None,
    serial: bool = False,
    imports: Sequence[str] = (),
    allow_change: Sequence[str] = (),
    redis: str | None = None,
    run: str | None = None,
) -> Results:
    """Train until the run ends. The arguments are the options of `apex train`, and `settings` are its `--set`.

    Other processes cannot see what this one has registered. So if the run needs your environment, wrapper or
    encoder, and `imports` names no module that registers it, the run is serial. An interrupt saves, and then raises.
    """
    flags = {"env.id": env, "run.preset": preset, "run.steps": steps, "run.stop_at_return": stop_at_return}
    flags |= {"run.time_limit": time_limit, "run.seed": seed, "learner.device": device}
    values = normalised(dotted(settings or {}) | {name: value for name, value in flags.items() if value is not None})
    modules = [imports] if isinstance(imports, str) else list(map(str, imports))
    request = Request.load(
        config=Path(config) if config else None, flags=values, imports=modules, allowed_changes=allow_change
    )
    request = replace(request, imports=tuple(map(_for_other_processes, request.imports)))
    plan, folder = launch.prepare(request, redis, run, Path(out) if out else None)
    if not serial and not request.imports and _needs_user_code(plan.settings):
        log.warning(
            "training in this process alone: for more, put what you register in a module, and name it in `imports`"
        )
        serial = True
    try:
        with _stop_on_interrupt() as stop:
            status = launch.train(
                request,
                plan,
                folder,
                stop,
                url=redis,
                name=run,
                wait=30 if redis else math.inf,
                actors=actors,
                serial=serial,
            )
    finally:
        folder.unlock("train")
    if status is None:
        raise ApexError(f"the run has ended, but its server is gone: its results are in {folder.path}")
    return Results(folder.path, *(status[name] for name in ("reason", "env_steps", "learner_steps", "mean_return")))


def _for_other_processes(module: str) -> str:
    """They lack what a script or notebook has added to `sys.path`, so they are told where the module was found."""
    top = sys.modules.get(module.partition(".")[0])
    if module.endswith(".py") or not (file := getattr(top, "__file__", None)):
        return module
    return f"{Path(file).parents[Path(file).name == '__init__.py']}{os.sep}{module}"


def _needs_user_code(settings: Settings) -> bool:
    spec = find_spec(settings.env.id)
    is_known = isinstance(spec.entry_point, str) and spec.entry_point.partition(".")[0] in _KNOWN_PACKAGES
    has_wrappers = any(entry.get("name") not in BUILT_IN_WRAPPERS for entry in settings.env.wrappers)
    return not is_known or has_wrappers or settings.network.encoder not in BUILT_IN_ENCODERS


@contextmanager
def _stop_on_interrupt() -> Iterator[Stop]:
    """The caller's own handler is back after the first interrupt, so a second one does what it always did."""
    stop = Stop()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, previous)
        threading.Thread(target=stop.set).start()  # The interrupted code may be holding the event's lock.

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield stop
    finally:
        signal.signal(signal.SIGINT, previous)
    if stop.is_set():
        raise KeyboardInterrupt
