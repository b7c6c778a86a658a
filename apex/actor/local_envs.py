"""Opens the environments that an actor or an evaluation steps itself, and checks that they are the run's."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from apex.config.settings import Settings
from apex.core.scheduler import Scheduler
from apex.core.spaces import EnvironmentSpec
from apex.envs.arranging import Arrangement, arranged, as_set
from apex.envs.goals import Hindsight
from apex.envs.isolation import close_idle_envs
from apex.envs.make import Builder, make_envs
from apex.envs.parallel import WorkerPool
from apex.envs.steering import Steering
from apex.envs.vector import DoubleBufferedEnvs, LockstepEnvs, VectorEnv
from apex.errors import UsageError
from apex.run.manifest import RunManifest

Envs = TypeVar("Envs", bound=VectorEnv)


@dataclass(frozen=True)
class LocalEnvs:
    """What an actor's environments are made from. `draw_seeds` takes their number."""

    manifest: RunManifest
    settings: Settings
    actor_id: int
    draw_seeds: Callable[[int], list[int]]
    device: torch.device
    scheduler: Scheduler
    steering: Steering

    def open(self, actors_on_host: int) -> tuple[VectorEnv, Arrangement]:
        """A serial run times nothing, since it must repeat. So by default they are where a debugger can reach them."""
        if self.scheduler.is_inline:
            return self._open(as_set(self.settings))
        builder = builder_of(self.manifest, self.settings, actor=self.actor_id)
        return arranged(self._open, self.settings, builder, actors_on_host=actors_on_host)

    def _open(self, arrangement: Arrangement) -> tuple[VectorEnv, Arrangement]:
        settings = replace(self.settings, env=arrangement.apply(self.settings.env))
        seeds = self.draw_seeds(arrangement.envs)
        goals = settings.replay.goals_per_step
        hindsight = Hindsight(goals, settings.agent.n_step) if goals else None
        options: dict[str, Any] = {"actor": self.actor_id, "hindsight": hindsight}

        if arrangement.workers > 1 and not self.scheduler.is_inline:
            close_idle_envs()
            code = builder_of(self.manifest, settings, **options).bundle()
            pool = WorkerPool(settings.env, code, seeds=seeds, room=arrangement.room, steering=self.steering)
            return _checked(pool, self.manifest, settings), arrangement

        def open_share(first: int, last: int) -> LockstepEnvs:
            is_timed = not self.scheduler.is_inline
            share = {"first_env": first, "timed": is_timed, "steering": self.steering}
            return envs_of(self.manifest, settings, seeds[first:last], **share, **options)

        overlaps = self.device.type == "cuda" if settings.actor.overlap is None else settings.actor.overlap
        if not overlaps or len(seeds) == 1:
            return open_share(0, len(seeds)), arrangement
        middle = len(seeds) // 2
        with ExitStack() as if_failed:
            first_half = if_failed.enter_context(closing(open_share(0, middle)))
            halves = DoubleBufferedEnvs(first_half, open_share(middle, len(seeds)))
            if_failed.pop_all()
        return halves, arrangement


def builder_of(manifest: RunManifest, settings: Settings, **options: Any) -> Builder:
    """The builder of a run's environments, with these further `options`."""
    stored = EnvironmentSpec.from_dict(manifest.spaces)
    return Builder(settings.env, settings.atari, threads=settings.actor.threads, stored=stored, **options)


def envs_of(manifest: RunManifest, settings: Settings, seeds: list[int], **options: Any) -> LockstepEnvs:
    """Make a run's environments with the `options` of `make_envs`."""
    stored = EnvironmentSpec.from_dict(manifest.spaces)
    envs = make_envs(
        settings.env, settings.atari, seeds=seeds, threads=settings.actor.threads, stored=stored, **options
    )
    return _checked(envs, manifest, settings)


def _checked(envs: Envs, manifest: RunManifest, settings: Settings) -> Envs:
    """Return the environments if they are what the run was made for."""
    if differences := envs.spaces.differences(manifest.spaces):
        envs.close()
        raise UsageError(f"{settings.env.id} differs from the run's here: it has {differences}")
    return envs
