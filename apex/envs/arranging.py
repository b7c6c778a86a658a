"""Times a simulator, and chooses how many environments an actor has, and in which processes they step."""

import logging
import math
import os
import resource
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil

from apex.config.sections import EnvSettings
from apex.config.settings import Settings
from apex.core.host import cores, family_of, free_memory, private_memory
from apex.envs.isolation import close_idle_envs
from apex.envs.make import Builder
from apex.envs.parallel import ParallelEnvs
from apex.envs.registry import family, is_built_in
from apex.envs.sharing import NoSecondError, SharedSimulatorError, refuse_shared_between_processes
from apex.envs.vector import LockstepEnvs
from apex.envs.watchdog import watchdog
from apex.errors import ApexError, UsageError

log = logging.getLogger(__name__)

Envs = TypeVar("Envs")

_COUNTS = "envs", "quick_envs", "max_envs"
_QUICK_SECONDS = 0.001
"""A step that takes less gains nothing from a process of its own."""
_WAITING_SHARE = 0.5
"""A simulator that computes for less than this share of a step is one that waits."""
_MOST_WORKERS = 200
"""Each takes four of the actor's file descriptors, of which 1,024 are usual."""
_TIMED_SECONDS = 0.5
_LEAST_TIMED_STEPS = 3
_MOST_TIMED_STEPS = 200


class Cost(NamedTuple):
    """What one environment takes. The seconds are those of a step, with its share of a reset."""

    seconds: float
    cpu_seconds: float
    memory: int
    process_memory: int = 0
    """What a worker with one environment takes, with all that it imports. It is 0 until one has been tried."""


class Host(NamedTuple):
    """An actor's share of its machine."""

    cores: int
    room: int
    """The bytes that its environments may take."""
    most_envs: int

    @classmethod
    def here(cls, *, actors: int, most_envs: int) -> "Host":
        return cls(math.ceil(cores() / actors), free_memory() // 2 // actors, most_envs // actors)


@dataclass(frozen=True)
class Arrangement:
    """How many environments there are, and in how many worker processes. With no workers, they are in the caller's."""

    envs: int
    workers: int
    room: int | None = None
    """If the user has not asked for that many, there may be fewer: as many as start, and fit into these bytes."""

    def __str__(self) -> str:
        envs = f"{'up to ' if self.room else ''}{self.envs:,} environment{'s' if self.envs > 1 else ''}"
        if not self.workers:
            return f"{envs} in this process"
        return f"{envs}, " + ("each in a process" if self.workers == self.envs else f"in {self.workers} processes")

    def apply(self, settings: EnvSettings) -> EnvSettings:
        return replace(settings, workers=self.workers)


def as_set(settings: Settings) -> Arrangement:
    """The arrangement that the settings give without any timing."""
    return Arrangement(settings.usual_envs, min(settings.env.workers or 0, settings.usual_envs))


def in_one_process(cost: Cost, host: Host, settings: Settings) -> Arrangement:
    fitting = max(1, host.room // max(1, cost.memory))
    return Arrangement(settings.actor.envs or min(settings.actor.quick_envs, fitting), workers=0)


def in_workers(cost: Cost, host: Host, settings: Settings) -> Arrangement:
    """A process per core for a simulator that computes. One that waits gets as many as the cores can serve.

    None is kept for the learner, since with more data it needs fewer updates, and the throttle leaves it time for them.
    """
    waits = cost.cpu_seconds < _WAITING_SHARE * cost.seconds
    if given := settings.actor.envs:
        fitting = max(1, host.room // max(1, cost.process_memory))
        return Arrangement(given, min(given, fitting, _MOST_WORKERS if waits else host.cores))
    count = host.cores
    if cost.seconds < _QUICK_SECONDS:  # It is here because it cannot share a process, and still gains from batches.
        count = settings.actor.quick_envs
    elif waits:
        count = round(host.cores * cost.seconds / max(cost.cpu_seconds, 1e-6))
    if is_numbered(settings.env):  # The user has as many simulators, or ports, as the preset has environments.
        count = min(count, settings.actor.quick_envs)
    count = max(1, min(count, host.most_envs))
    return Arrangement(count, count, host.room)


def is_numbered(env: EnvSettings, by: str = "$env") -> bool:
    """Whether each environment is told its index, or with "$actor" its actor's, so that they may differ."""
    return by in str((env.kwargs, env.wrappers))


def is_counted_by_timing(settings: Settings) -> bool:
    """Whether an actor chooses the number of its environments. One such actor can use a whole host."""
    return settings.actor.envs is None and _is_timed(settings.env)


def _is_timed(env: EnvSettings) -> bool:
    """Atari's emulators have threads of their own, and need no workers."""
    return env.workers is None and family(env.id) != "atari"


def arranged(
    build: Callable[[Arrangement], Envs],
    settings: Settings,
    builder: Builder,
    *,
    actors_on_host: int = 1,
    most: int | None = None,
) -> Envs:
    """Call `build` with the arrangement that suits the simulator, or with the other one if that fails.

    What the user has set is obeyed. The `builder` makes the environments that are tried out. A caller may have a use
    for so many at `most`, and then only a choice of workers is logged.
    """
    env = settings.env
    if most:
        actor = settings.actor
        limited: dict[str, Any] = {name: min(most, getattr(actor, name)) for name in _COUNTS if getattr(actor, name)}
        settings = replace(settings, actor=replace(actor, **limited))
    if not _is_timed(env) or settings.actor.envs == 1 or most == 1:
        return build(as_set(settings))
    host = Host.here(actors=actors_on_host, most_envs=settings.actor.max_envs)
    cost = measure(builder)

    def build_in(choose: Callable[[Cost, Host, Settings], Arrangement]) -> Envs:
        arrangement = choose(cost, host, settings)
        envs = build(arrangement)
        times = f"{1000 * cost.seconds:,.3g} ms, and computes for {1000 * cost.cpu_seconds:,.3g} ms"
        if arrangement.workers or not most:
            log.info("a step of %s takes %s: stepping %s", env.id, times, arrangement)
        return envs

    apart = partial(_in_tried_workers, builder)
    first, second = (in_one_process, apart) if cost.seconds < _QUICK_SECONDS else (apart, in_one_process)
    try:
        return build_in(first)
    except ApexError as error:
        failure = error
    log.info("trying another way to step %s, since %s", env.id, str(failure).partition(". ")[0])
    try:
        return build_in(second)
    except ApexError:
        if isinstance(failure, SharedSimulatorError):  # The other error would suggest workers.
            raise failure from None
        raise


def _in_tried_workers(builder: Builder, cost: Cost, host: Host, settings: Settings) -> Arrangement:
    """As `in_workers`, after trying out two: whether both start, whether they share a world, and their memory."""
    close_idle_envs()
    arrangement = in_workers(cost, host, settings)
    if arrangement.envs == 1 or is_built_in(settings.env):
        return arrangement

    def start_worker(index: int) -> LockstepEnvs:
        nonlocal cost
        others = set(family_of(os.getpid()))
        envs = _in_a_worker(builder, index)
        memory = private_memory(set(family_of(os.getpid())) - others)
        cost = cost._replace(process_memory=max(memory, cost.process_memory))
        return envs

    try:
        refuse_shared_between_processes(settings.env.id, start_worker)
    except NoSecondError as error:
        if settings.actor.envs:
            raise
        log.warning("going on with one of %s, since a second would not start: %s", settings.env.id, error)
        return Arrangement(1, 1)
    return in_workers(cost, host, settings)


def _in_a_worker(builder: Builder, index: int) -> LockstepEnvs:
    return ParallelEnvs(builder.settings, builder.bundle(), seeds=[index], first_env=index)


def measure(builder: Builder) -> Cost:
    """Play one environment at random for a moment. What it starts in other processes counts as its own."""
    if not (builder.settings.step_timeout or watchdog.needs_workers):
        try:
            return _measure(lambda: builder.envs(0, [0]))
        except UsageError:
            raise
        except ApexError:  # It may start only once in a process, and have done so.
            close_idle_envs()
    return _measure(lambda: _in_a_worker(builder, 0))


def _measure(build: Callable[[], LockstepEnvs]) -> Cost:
    others = set(family_of(os.getpid())[1:])
    memory = psutil.Process().memory_info().rss
    with closing(build()) as envs:
        helpers = [each for each in family_of(os.getpid())[1:] if each not in others and each.pid != watchdog.pid]
        rng = np.random.default_rng(0)

        def step() -> None:
            envs.step(envs.spaces.random_actions(envs.observations, rng))

        step()  # The first may load or compile something.
        helpers_seconds = _cpu_seconds(helpers)
        steps = [_timed(step)]
        deadline = time.monotonic() + _TIMED_SECONDS
        while len(steps) < _LEAST_TIMED_STEPS or (len(steps) < _MOST_TIMED_STEPS and time.monotonic() < deadline):
            steps.append(_timed(step))
        helpers_seconds = (_cpu_seconds(helpers) - helpers_seconds) / len(steps)
        reset = _timed(envs.restart)
        memory = psutil.Process().memory_info().rss - memory + private_memory(helpers)
    # The longest step is left out, since the machine may have been busy. An episode may be too long to have ended.
    seconds, cpu_seconds = np.mean(sorted(steps)[:-1], axis=0) + np.divide(reset, _MOST_TIMED_STEPS)
    return Cost(seconds, min(seconds, cpu_seconds + helpers_seconds), memory)


def _timed(call: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds that a call takes, and those for which this process computes.

    A call that never sleeps is taken to last as long as it computes, since any further time was that of a busy machine.
    """
    sleeps = _sleeps()
    began = time.perf_counter()
    cpu_began = time.process_time()
    call()
    seconds = time.perf_counter() - began
    cpu_seconds = time.process_time() - cpu_began
    was_awake = 0 < sleeps == _sleeps()  # Some sandboxes count none.
    return min(seconds, cpu_seconds) if was_awake else seconds, cpu_seconds


def _sleeps() -> int:
    """Those of this thread, where the system tells them apart. Others also sleep while it only waits for a core."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])  # Its own, and those of the children that it has waited for.
    return total
