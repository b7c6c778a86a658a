"""A run's environments, in whichever process needs them."""

from dataclasses import replace
from typing import Any

from apex.config.settings import Settings
from apex.core.spaces import EnvironmentSpec
from apex.envs.make import make_envs
from apex.envs.registry import is_built_in
from apex.envs.vector import VectorEnv
from apex.errors import UsageError
from apex.run.manifest import RunManifest


def beside_an_actor(settings: Settings) -> Settings:
    """For a second role in the process of a serial run. With one environment per actor, two may not share a process."""
    is_alone = settings.actor.envs == 1 and not is_built_in(settings.env)
    return replace(settings, env=replace(settings.env, workers=1)) if is_alone else settings


def envs_of(manifest: RunManifest, settings: Settings, seeds: list[int], **options: Any) -> VectorEnv:
    """Make them with the `options` of `make_envs`, and check that they are what the run was made for."""
    stored = EnvironmentSpec.from_dict(manifest.spaces)
    envs = make_envs(
        settings.env, settings.atari, seeds=seeds, threads=settings.actor.threads, stored=stored, **options
    )
    if differences := envs.spaces.differences(manifest.spaces):
        envs.close()
        raise UsageError(f"{settings.env.id} differs from the run's here: it has {differences}")
    return envs
