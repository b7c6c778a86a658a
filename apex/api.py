"""The Python calls `apex.train`, `apex.evaluate` and `apex.compare`: the commands `apex train` and `apex eval`."""

import importlib.util
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from apex.agents.devices import keeping_torch
from apex.config.settings import dotted
from apex.config.sources import Overrides, normalised, parse_duration, saved_settings
from apex.core.arrays import Array
from apex.core.files import anchored
from apex.core.signals import Stop, stop_on_interrupt
from apex.envs.isolation import CodeBundle, import_user_code, isolate_global_state
from apex.envs.registry import EnvSource, named
from apex.errors import ApexError, UsageError
from apex.launch import seeds as several
from apex.launch.options import TrainOptions
from apex.launch.roles import bundle_code
from apex.progress import Callback, Progress
from apex.report.tables import read_table
from apex.run.folder import RunFolder
from apex.run.status import Status

if TYPE_CHECKING:
    from apex.evaluator.evaluate import EvalOptions

log = logging.getLogger(__name__)

File = str | os.PathLike[str]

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


@dataclass(frozen=True)
class Evaluation:
    """What `apex.evaluate` returns."""

    mean: float
    ci_low: float | None
    ci_high: float | None
    """The ends of Student's 95% interval, or None after a single episode."""
    returns: list[float]
    lengths: list[int]
    extras: dict[str, float]
    """The means of the episodes' other columns, such as info_is_success."""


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
    _check_counts(seeds=(seeds, 1), at_once=(at_once, 1))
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
            imports=_as_texts(imports),
            allowed_changes=_as_texts(allow_change),
        )
        imported = tuple(map(_with_its_folder, overrides.imports))
        # Whether a child can come by the user's code without a pickle, by importing it.
        is_importable = bool(imported) and (env is None or isinstance(env, str))
        options = TrainOptions(
            overrides=replace(overrides, imports=imported),
            steps_here=serial or not is_importable,
            out=Path(out) if out else None,
            demos=_as_texts(demos),
            clip_actions=clip_actions,
            steer=_as_texts(steer),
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
            code = _code_of_seeds(plan, imported, is_importable=is_importable)
            users_code.close()
            return _train_seeds(plan, code, options.out or plan.folder.path.relative_to(start), callback, stop)
        runner = several.runner_of(options)
        spec, folder = runner.prepare(options)
        stack.callback(folder.unlock, "train")
        code = CodeBundle(imported)
        if not serial:
            known = spec.settings if spec else saved_settings(folder)
            try:
                code = bundle_code((known.values() if known else {}) | overrides.values, imported)
            except UsageError as error:
                if on and not is_importable:
                    raise UsageError(_CANNOT_BE_CARRIED.format("other hosts", error)) from None
                if not is_importable:
                    log.warning(_CANNOT_BE_SENT, error)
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


def _code_of_seeds(plan: several.Plan, imported: tuple[str, ...], *, is_importable: bool) -> CodeBundle:
    first = plan.seeds[0]
    known = plan.spec.settings if plan.spec else saved_settings(RunFolder(first.folder))
    try:
        return bundle_code((known.values() if known else {}) | first.options.overrides.values, imported)
    except UsageError as error:
        if is_importable:
            return CodeBundle(imported)
        raise UsageError(_CANNOT_BE_CARRIED.format("the seeds' processes", error)) from None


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


def evaluate(
    folder: File,
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    checkpoint: str | int | None = None,
    seed: int = 0,
    device: str = "cpu",
    max_episode_steps: int | None = None,
    video: File | None = None,
    record: File | None = None,
    overwrite: bool = False,
    imports: Sequence[str] = (),
) -> Evaluation:
    """Score a checkpoint of the run in `folder` without exploration, in this process.

    By default the checkpoint is the one that the run delivers, and `env` is the run's. `env_kwargs` and `settings`
    go on top of the run's, and make a variant of its task.
    """
    from apex.evaluator.evaluate import evaluate_checkpoint  # It needs torch, which a supervisor does without.

    given = {"episodes": episodes, "seed": seed, "device": device, "max_episode_steps": max_episode_steps}
    with stop_on_interrupt() as stop, _evaluating(env, env_kwargs, settings, imports, given) as options:
        summary = evaluate_checkpoint(
            RunFolder(Path(folder)),
            None if checkpoint is None else str(checkpoint),
            options,
            stop,
            video=Path(video) if video else None,
            record=Path(record) if record else None,
            overwrite=overwrite,
        )
    assert summary, "only an interrupt stops it, and that has been raised"
    return Evaluation(**{field.name: summary[field.name] for field in fields(Evaluation)})


def compare(
    folders: File | Sequence[File],
    env: EnvSource | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    settings: Mapping[str, Any] | None = None,
    by: Sequence[str] = (),
    episodes: int | None = None,
    checkpoint: str | int | None = None,
    seed: int = 0,
    device: str = "cpu",
    max_episode_steps: int | None = None,
    imports: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Play the runs in these folders on the same episodes. Returns the rows of `apex eval --json`, the best first."""
    from apex.evaluator.comparing import compare_policies

    given = {"episodes": episodes, "seed": seed, "device": device, "max_episode_steps": max_episode_steps}
    name = None if checkpoint is None else str(checkpoint)
    with stop_on_interrupt() as stop, _evaluating(env, env_kwargs, settings, imports, given) as options:
        return compare_policies(list(map(Path, _as_texts(folders))), name, options, stop, _as_texts(by))


@contextmanager
def _evaluating(
    env: EnvSource | None,
    env_kwargs: Mapping[str, Any] | None,
    settings: Mapping[str, Any] | None,
    imports: Sequence[str],
    given: dict[str, Any],
) -> Iterator["EvalOptions"]:
    """Load the user's code, and shield the caller's process from what an evaluation changes."""
    from apex.evaluator.evaluate import EvalOptions

    _check_counts(episodes=(given["episodes"], 1), max_episode_steps=(given["max_episode_steps"], 1))
    _check_counts(seed=(given["seed"], 0))
    values = normalised(dotted(settings or {}) | dotted({"env.kwargs": env_kwargs or {}}))
    with named(env) as full_id, isolate_global_state(), keeping_torch():
        module, _, env_id = (full_id or "").rpartition(":")
        import_user_code([*_as_texts(imports), *filter(None, [module])])
        yield EvalOptions(env=env_id, settings=values, **given)


def _check_counts(**counts: tuple[object, int]) -> None:
    """Each is given with the least that it may be."""
    for name, (count, least) in counts.items():
        if not (count is None or (isinstance(count, Integral) and int(count) >= least)):
            raise UsageError(f"{name} must be a whole number of at least {least}, not {count!r}")


def _check_arguments(callback: object, actors: int | None, save_every: object, redis: str | None) -> None:
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback must be a function that takes the progress, not {callback!r}")
    if not (actors is None or 0 <= actors <= 1024):
        raise UsageError(f"actors must be from 0 to 1,024, not {actors!r}")
    if redis and save_every:
        raise UsageError("save_every is for the private server: with `redis`, give it to `apex server`")


def _seconds(given: float | str) -> float:
    return math.inf if given == math.inf else parse_duration(str(given))


def _as_texts(given: File | Sequence[File]) -> tuple[str, ...]:
    """Read an argument that takes one text or path, or several."""
    return tuple(map(str, [given] if isinstance(given, str | os.PathLike) else given))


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
