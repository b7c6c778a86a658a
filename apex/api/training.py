"""`apex.train`."""

import importlib.util
import logging
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from apex.agents.devices import keeping_torch
from apex.api.arguments import File, as_texts, check_counts
from apex.config.settings import Settings, dotted
from apex.config.sources import Overrides, normalised, parse_duration, saved_settings
from apex.core.arrays import Array
from apex.core.files import anchored
from apex.core.signals import Stop, stop_on_interrupt
from apex.envs.isolation import CodeBundle, isolate_global_state
from apex.envs.registry import EnvSource, named
from apex.errors import ApexError, UsageError
from apex.launch import seeds as several
from apex.launch.options import TrainOptions
from apex.launch.roles import bundle_code
from apex.progress import Callback, Progress
from apex.report.tables import read_table
from apex.run.folder import RunFolder
from apex.run.status import Status

log = logging.getLogger(__name__)

_SECONDS_FOR_A_SERVER = 30.0
_CANNOT_BE_SENT = (
    "training in this process alone, since your code cannot be sent to others (%s). "
    "For more, register it in a module, and name that in `imports`"
)
_CANNOT_BE_CARRIED = "your code cannot be sent to {} ({}): register it in a module, and name that in `imports`"


@dataclass(frozen=True)
class Results:
    """What `apex.train` returns."""

    score: float | None
    """Of the policy that the run delivers, from episodes without exploration. None if it was never evaluated."""
    score_interval: tuple[float, float] | None
    """The ends of its 95% interval."""
    score_env_steps: int | None
    """The run's steps when that policy was set aside."""
    folder: Path
    reason: str
    """Why the run ended."""
    env_steps: int
    learner_steps: int
    mean_return: float | None
    """Of the last 100 training episodes."""

    @classmethod
    def from_status(cls, folder: Path, status: Status | None) -> "Results":
        if status is None:
            raise ApexError(f"the run has ended, but its server is gone: its results are in {folder}")
        best = status["best"]
        return cls(
            score=best and best["mean"],
            score_interval=best and (best["ci_low"], best["ci_high"]),
            score_env_steps=best and best["env_steps"],
            folder=folder,
            **{name: status[name] for name in ("reason", "env_steps", "learner_steps", "mean_return")},
        )

    @property
    def episodes(self) -> dict[str, Array]:
        """The numeric columns of episodes.csv."""
        return read_table(self.folder / "episodes.csv")

    @property
    def metrics(self) -> dict[str, Array]:
        """The numeric columns of metrics.csv."""
        return read_table(self.folder / "metrics.csv")

    @property
    def evaluations(self) -> dict[str, Array]:
        """The numeric columns of evaluations.csv."""
        path = self.folder / "evaluations.csv"
        return read_table(path) if path.exists() else {}

    def _repr_png_(self) -> bytes | None:
        """Let a notebook show the learning curve."""
        plot = RunFolder(self.folder).plot
        return plot.read_bytes() if plot.is_file() else None


def train(
    env: EnvSource | None = None,
    *,
    preset: str | None = None,
    config: File | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    stop_at_return: float | None = None,
    time_limit: float | str | None = None,
    seed: int | None = None,
    seeds: int | None = None,
    at_once: int | None = None,
    device: str | None = None,
    actor_device: str | None = None,
    start_from: File | None = None,
    demos: File | Sequence[File] = (),
    clip_actions: bool = False,
    out: File | None = None,
    actors: int | None = None,
    on: str | None = None,
    on_options: Mapping[str, object] | None = None,
    serial: bool = False,
    save_every: float | str | None = None,
    imports: Sequence[str] = (),
    allow_change: Sequence[str] = (),
    abandon_replay: bool = False,
    redis: str | None = None,
    run: str | None = None,
    wait: float | str | None = None,
    track: str | None = None,
    steer: Sequence[str] = (),
    callback: Callable[[Progress], object] | None = None,
) -> Any:
    """Train until the run ends. The arguments are the options of `apex train`, and `settings` are its `--set`.

    `env` is an id, a class, a function that makes an environment, or a `VectorEnv`. `callback` is called about once a
    second, and stops the run by returning a true value. If it raises, or on an interrupt, the run is saved first.
    It returns `Results`, or for several seeds a list of them.
    """
    _check_arguments(callback, actors, save_every, redis)
    check_counts(seeds=(seeds, 1), at_once=(at_once, 1))
    if seeds and seeds > several.MAX_SEEDS:
        raise UsageError(f"seeds must be at most {several.MAX_SEEDS:,}, not {seeds!r}")
    if wait is None:
        wait = _SECONDS_FOR_A_SERVER if redis else math.inf
    start = Path.cwd()
    with stop_on_interrupt() as stop, anchored(), ExitStack() as stack:
        users_code = stack.enter_context(ExitStack())
        flags = {
            "env.id": users_code.enter_context(named(env)),
            "run.preset": preset,
            "run.steps": steps,
            "run.stop_at_return": stop_at_return,
            "run.time_limit": time_limit,
            "run.seed": seed,
            "run.start_from": start_from,
            "run.track": track,
            "learner.device": device,
            "actor.device": actor_device,
        }
        values = dotted(settings or {}) | {name: value for name, value in flags.items() if value is not None}
        overrides = Overrides.load(
            config=Path(config) if config else None,
            flags=normalised(values),
            imports=as_texts(imports),
            allowed_changes=as_texts(allow_change),
        )
        imported = tuple(map(_with_its_folder, overrides.imports))
        # Whether a child can come by the user's code without a pickle, by importing it.
        is_importable = bool(imported) and (env is None or isinstance(env, str))
        options = TrainOptions(
            overrides=replace(overrides, imports=imported),
            steps_here=serial or not is_importable,
            out=Path(out) if out else None,
            demos=as_texts(demos),
            clip_actions=clip_actions,
            steer=as_texts(steer),
            actors=actors,
            serial=serial,
            url=redis,
            name=run,
            wait=_seconds(wait),
            save_every=None if save_every is None else _seconds(save_every),
            abandon_replay=abandon_replay,
            on=on,
            on_options=dict(on_options or {}),
        )
        users_code.enter_context(isolate_global_state())
        if seeds or several.begun_in(options.out):
            plan = several.prepare(options, seeds, at_once)
            stack.callback(plan.folder.unlock, "train")
            first = plan.seeds[0]
            known = plan.spec.settings if plan.spec else saved_settings(RunFolder(first.folder))
            code = _bundle(known, first.options, is_importable=is_importable, needed_in="the seeds' processes")
            assert code
            users_code.close()
            return _train_seeds(plan, code, options.out or plan.folder.path.relative_to(start), callback, stop)
        runner = several.runner_of(options)
        spec, folder = runner.prepare(options)
        stack.callback(folder.unlock, "train")
        code = None
        if not serial:
            known = spec.settings if spec else saved_settings(folder)
            code = _bundle(known, options, is_importable=is_importable, needed_in=on and "other hosts")
        if not code:
            code = CodeBundle(imported)
            options = replace(options, serial=True)
        if options.serial:
            stack.enter_context(keeping_torch())
        else:
            users_code.close()
        path = options.out or folder.path.relative_to(start)
        on_progress = Callback(callback, path, options.steer, stop)
        status = runner.run_training(options, spec, folder, code, stop, on_progress=on_progress)
        if on_progress.failure is not None:
            raise on_progress.failure
    return Results.from_status(path, status)


def _bundle(
    known: Settings | None, options: TrainOptions, *, is_importable: bool, needed_in: str | None
) -> CodeBundle | None:
    """The user's code for other processes. If it cannot be sent, that is an error where it is needed, or else None."""
    overrides = options.overrides
    try:
        return bundle_code((known.values() if known else {}) | overrides.values, overrides.imports)
    except UsageError as error:
        if is_importable:
            return CodeBundle(overrides.imports)
        if needed_in:
            raise UsageError(_CANNOT_BE_CARRIED.format(needed_in, error)) from None
        log.warning(_CANNOT_BE_SENT, error)
        return None


def _train_seeds(
    plan: several.Plan, code: CodeBundle, path: Path, function: Callable[[Progress], object] | None, stop: Stop
) -> list[Results]:
    callbacks = {
        seed.number: Callback(function, path / seed.folder.name, seed.options.steer, stop) for seed in plan.seeds
    }
    several.run_seeds(plan, code, stop, lambda seed: (seed.status and callbacks[seed.number](seed.status)) or None)
    for callback in callbacks.values():
        if callback.failure is not None:
            raise callback.failure
    if stop.is_set():  # The interrupt is raised by the caller.
        return []
    several.raise_failures(plan)
    return [Results.from_status(path / seed.folder.name, seed.status) for seed in plan.seeds]


def _check_arguments(callback: object, actors: int | None, save_every: object, redis: str | None) -> None:
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback must be a function that takes the progress, not {callback!r}")
    if not (actors is None or 0 <= actors <= 1024):
        raise UsageError(f"actors must be from 0 to 1,024, not {actors!r}")
    if redis and save_every:
        raise UsageError("save_every is for the private server: with `redis`, give it to `apex server`")


def _seconds(given: float | str) -> float:
    return math.inf if given == math.inf else parse_duration(str(given))


def _with_its_folder(module: str) -> str:
    """Put before a module's name the folder where it is found, since a script may have added that to `sys.path`."""
    top = module.partition(".")[0]
    if module.endswith(".py") or not top.isidentifier():
        return module
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    if not (spec and spec.has_location and spec.origin):
        return module
    origin = Path(spec.origin)
    folder = origin.parent.parent if origin.name == "__init__.py" else origin.parent
    return f"{folder}{os.sep}{module}"
