"""`apex.train`: the command of that name, as a function."""

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from apex.agents.devices import keeping_torch
from apex.api.caller import Callback, as_texts, for_other_processes, stop_on_interrupt
from apex.api.results import Progress, Results
from apex.config.request import Request
from apex.config.settings import Values, dotted
from apex.config.sources import normalised, parse_duration
from apex.core.files import anchored
from apex.envs.isolation import hosting
from apex.envs.registry import EnvSource, named
from apex.errors import ApexError, UsageError
from apex.launch import train as supervisor
from apex.launch.code import packed, registrations

log = logging.getLogger(__name__)

File = str | os.PathLike[str]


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
    device: str | None = None,
    actor_device: str | None = None,
    start_from: File | None = None,
    demos: File | Sequence[File] = (),
    clip_actions: bool = False,
    out: File | None = None,
    actors: int | None = None,
    serial: bool = False,
    save_every: float | str | None = None,
    imports: Sequence[str] = (),
    allow_change: Sequence[str] = (),
    abandon_replay: bool = False,
    redis: str | None = None,
    run: str | None = None,
    wait: float | str | None = None,
    callback: Callable[[Progress], object] | None = None,
) -> Results:
    """Train until the run ends. The arguments are the options of `apex train`, and `settings` are its `--set`.

    `env` is an id, a class, or a function that makes an environment. `callback` is called about once a second, and
    stops the run by returning a true value. If it raises, or on an interrupt, the run is saved first.
    """
    flags = {"run.preset": preset, "run.steps": steps, "run.stop_at_return": stop_at_return, "run.seed": seed}
    flags |= {"run.time_limit": time_limit, "learner.device": device, "actor.device": actor_device}
    _check(callback, actors, save_every, redis)
    save_every, wait = _seconds(save_every), _seconds(wait)
    with ExitStack() as stack:
        stop, start = stack.enter_context(stop_on_interrupt()), Path.cwd()
        stack.enter_context(anchored())
        users_code = stack.enter_context(ExitStack())
        given = flags | {"env.id": users_code.enter_context(named(env)), "run.start_from": start_from}
        values = dotted(settings or {}) | {name: value for name, value in given.items() if value is not None}
        request = Request.load(
            config=Path(config) if config else None,
            flags=normalised(values),
            imports=as_texts(imports),
            allowed_changes=as_texts(allow_change),
        )
        imported = tuple(map(for_other_processes, request.imports))
        request = replace(request, demos=as_texts(demos), clip_actions=clip_actions, imports=imported)
        request = replace(request, steps_here=serial or callable(env) or not imported)
        users_code.enter_context(hosting())
        spec, folder = supervisor.prepare(request, redis, run, Path(out) if out else None)
        stack.callback(folder.unlock, "train")
        handed = None
        if not serial:
            handed, serial = _hand_over(
                spec.settings.values() if spec else request.values,
                stack,
                is_imported=bool(imported) and not callable(env),
            )
        if serial:
            stack.enter_context(keeping_torch())
        else:
            users_code.close()
        path = Path(out) if out else folder.path.relative_to(start)
        status = supervisor.train(
            request,
            spec,
            folder,
            stop,
            url=redis,
            name=run,
            wait=(30 if redis else math.inf) if wait is None else wait,
            actors=actors,
            serial=serial,
            save_every=save_every,
            abandon_replay=abandon_replay,
            registered=handed,
            on_progress=(told := Callback(callback, path, stop)),
        )
        if told.failure is not None:
            raise told.failure
    if status is None:
        raise ApexError(f"the run has ended, but its server is gone: its results are in {folder.path}")
    return Results.from_status(path, status)


def _check(callback: object, actors: int | None, save_every: object, redis: str | None) -> None:
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback must be a function that takes the progress, not {callback!r}")
    if not (actors is None or 0 <= actors <= 1024):
        raise UsageError(f"actors must be from 0 to 1,024, not {actors!r}")
    if redis and save_every:
        raise UsageError("save_every is for the private server: with `redis`, give it to `apex server`")


def _seconds(given: float | str | None) -> float | None:
    return given if given is None or given == math.inf else parse_duration(str(given))


def _hand_over(values: Values, stack: ExitStack, *, is_imported: bool) -> tuple[int | None, bool]:
    """The descriptor that brings the user's code to other processes, if any, and whether the run must be serial."""
    try:
        return stack.enter_context(packed(calls)).fileno() if (calls := registrations(values)) else None, False
    except UsageError as error:
        if not is_imported:
            log.warning(
                "training in this process alone, since your code cannot be sent to others (%s). "
                "For more, register it in a module, and name that in `imports`",
                error,
            )
        return None, not is_imported
