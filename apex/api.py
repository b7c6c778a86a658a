"""`apex.train`: the command of that name, as a function."""

import importlib.util
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from types import FrameType
from typing import Any

from apex.agents.devices import keeping_torch
from apex.agents.registry import BUILT_IN_ENCODERS
from apex.config.request import Request
from apex.config.settings import Settings, dotted
from apex.config.sources import normalised
from apex.envs.hosting import hosting
from apex.envs.registry import is_built_in
from apex.envs.settings import REMOTE
from apex.errors import ApexError, StoppedError, UnreachableError
from apex.replay.fields import Array
from apex.report.tables import read_table
from apex.runtime.signals import Stop
from apex.supervise import train as supervisor

log = logging.getLogger(__name__)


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

    Other processes cannot see what this one has registered. So if the run needs your environment, wrapper, encoder or
    agent, and `imports` names no module that registers it, the run is serial. An interrupt saves, and then raises.
    """
    flags = {"env.id": env, "run.preset": preset, "run.steps": steps, "run.stop_at_return": stop_at_return}
    flags |= {"run.time_limit": time_limit, "run.seed": seed, "learner.device": device}
    values = normalised(dotted(settings or {}) | {name: value for name, value in flags.items() if value is not None})
    modules = [imports] if isinstance(imports, str) else list(map(str, imports))
    request = Request.load(
        config=Path(config) if config else None, flags=values, imports=modules, allowed_changes=allow_change
    )
    with ExitStack() as stack:
        stop = stack.enter_context(_stop_on_interrupt())
        start = Path.cwd()
        stack.enter_context(hosting())
        imported = tuple(map(_for_other_processes, request.imports))
        request = replace(request, imports=imported, steps_here=serial or not imported)
        spec, folder = supervisor.prepare(request, redis, run, Path(out) if out else None)
        stack.callback(folder.unlock, "train")
        if spec and not serial and not request.imports and _needs_user_code(spec.settings):
            log.warning(
                "training in this process alone: for more, put what you register in a module, and name it in `imports`"
            )
            serial = True
        if serial:
            stack.enter_context(keeping_torch())
        wait = 30 if redis else math.inf
        status = supervisor.train(
            request, spec, folder, stop, url=redis, name=run, wait=wait, actors=actors, serial=serial
        )
    if status is None:
        raise ApexError(f"the run has ended, but its server is gone: its results are in {folder.path}")
    path = Path(out) if out else folder.path.relative_to(start)
    return Results(path, *(status[name] for name in ("reason", "env_steps", "learner_steps", "mean_return")))


def _for_other_processes(module: str) -> str:
    """They lack what a script or notebook has added to `sys.path`, so they are told where the module is found."""
    if module.endswith(".py") or not (top := module.partition(".")[0]).isidentifier():
        return module
    spec = getattr(sys.modules.get(top), "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    if not (spec and spec.has_location and spec.origin):
        return module
    return f"{Path(spec.origin).parents[Path(spec.origin).name == '__init__.py']}{os.sep}{module}"


def _needs_user_code(settings: Settings) -> bool:
    is_own_agent = not settings.traits.__module__.startswith("apex.agents.")
    return (
        is_own_agent
        or not (settings.env.id == REMOTE or is_built_in(settings.env))
        or settings.network.encoder not in BUILT_IN_ENCODERS
    )


@contextmanager
def _stop_on_interrupt() -> Iterator[Stop]:
    """A second interrupt goes to the caller's own handler, and so does what it always did."""
    stop, interrupts = Stop(), count()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def handle(number: int, frame: FrameType | None) -> None:
        if next(interrupts) == 0:
            threading.Thread(target=stop.set).start()  # The interrupted code may be holding the event's lock.
        else:
            (previous if callable(previous) else signal.default_int_handler)(number, frame)

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield stop
    except (StoppedError, UnreachableError):
        if not stop.is_set():
            raise
    finally:
        signal.signal(signal.SIGINT, previous)
    if stop.is_set():
        raise KeyboardInterrupt
