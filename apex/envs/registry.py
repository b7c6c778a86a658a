"""From an environment's id to the environments themselves."""

import importlib
from contextlib import suppress
from types import ModuleType
from typing import Literal

import gymnasium

from apex.envs.gym import GymEnvs
from apex.envs.settings import AtariSettings, EnvSettings
from apex.envs.vector import Envs
from apex.store.errors import ApexError, UsageError, suggest

Family = Literal["atari", "minatar", "other"]

_FAMILIES: dict[str, Family] = {"ALE": "atari", "MinAtar": "minatar"}


def family(env_id: str) -> Family:
    return _FAMILIES.get(env_id.partition("/")[0], "other")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f'{error}: install it with `pip install ".[{extra}]"` in a clone of apex') from None


def find_spec(env_id: str) -> gymnasium.envs.registration.EnvSpec:
    """Look an id up. It may come from Redis, so it is never taken for the name of a module to import."""
    _register(family(env_id))
    if env_id not in gymnasium.registry:
        for optional in _FAMILIES.values():
            with suppress(UsageError):
                _register(optional)
        # ALE's older ids imply preprocessing of their own, which apex would silently replace.
        known = [name for name, spec in gymnasium.registry.items() if _is_usable(name, spec)]
        raise UsageError(
            f"unknown environment {env_id!r}: {suggest(env_id, known)}. "
            "If your own code registers it, load that with --import MODULE"
        )
    spec = gymnasium.registry[env_id]
    if not _is_usable(env_id, spec):
        raise UsageError(f"name Atari games as ALE does now, such as 'ALE/Pong-v5', not {env_id!r}")
    return spec


def make_envs(
    env: EnvSettings, atari: AtariSettings, *, seeds: list[int], threads: int = 1, render: bool = False
) -> Envs:
    """One environment per seed."""
    spec = find_spec(env.id)
    if family(env.id) == "atari":
        from apex.envs.atari import AtariEnvs

        limit = env.max_episode_steps
        return AtariEnvs(spec.kwargs["game"], atari, seeds=seeds, max_steps=limit, threads=threads, render=render)

    def build() -> gymnasium.Env[object, object]:
        options = {"render_mode": "rgb_array"} if render else {}
        try:
            return gymnasium.make(spec, env.max_episode_steps, disable_env_checker=True, **options)
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            hint = 'run `pip install ".[box2d]"` in a clone of apex' if "box2d" in str(spec.entry_point) else error
            raise UsageError(f"{env.id} needs a library that is not installed: {hint}") from None
        except Exception as error:
            raise ApexError(f"{env.id} could not be built: {type(error).__name__}: {error}") from error

    return GymEnvs(env.id, build, seeds=seeds)


def _is_usable(env_id: str, spec: gymnasium.envs.registration.EnvSpec) -> bool:
    return family(env_id) == "atari" or not str(spec.entry_point).startswith("ale_py")


def _register(name: Family) -> None:
    if name == "atari":
        import_extra("ale_py", "atari")
    elif name == "minatar" and "MinAtar/Breakout-v0" not in gymnasium.registry:
        import_extra("minatar.gym", "minatar").register_envs()
