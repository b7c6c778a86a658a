"""From an environment's id to the environments themselves."""

import importlib
import pickle
import shlex
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from importlib import metadata
from types import ModuleType
from typing import Any, Literal

import cloudpickle
import gymnasium
from gymnasium.envs.registration import load_env_creator

from apex.core.spaces import MASK, EnvironmentSpec
from apex.envs.action_spaces import may_be_masked
from apex.envs.closing import Env, close_all, idle_envs
from apex.envs.failing import FAILURES, refuse_if_lasting
from apex.envs.goals import Hindsight
from apex.envs.gym import GymEnvs
from apex.envs.multi_agent import MultiAgentEnv, as_gymnasium, pettingzoo_specs
from apex.envs.parallel import ParallelEnvs
from apex.envs.settings import OBJECT_PREFIX, REMOTE, AtariSettings, EnvSettings
from apex.envs.sharing import refuse_shared_simulator
from apex.envs.statistics import dropped_wrappers, without_statistics
from apex.envs.user_code import import_user_code, imported_so_far
from apex.envs.values import ListOrTuple
from apex.envs.vector import VectorEnv
from apex.envs.watchdog import needs_workers
from apex.envs.wrappers import MaskFromMethod, find_wrapper, is_built_in_wrapper
from apex.errors import ApexError, UnknownEnvError, UsageError, unknown
from apex.run.withheld import redact, refuse_withheld

Family = Literal["atari", "minatar", "other"]

_FAMILIES: dict[str, Family] = {"ALE": "atari", "MinAtar": "minatar"}
_NOT_FOR_ATARI = ("kwargs", "wrappers", "frame_stack", "info_last", "info_sum", "workers", "seed_limit")
_KNOWN_PACKAGES = ("gymnasium", "ale_py", "minatar")


def family(env_id: str) -> Family:
    return _FAMILIES.get(env_id.partition("/")[0], "other")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{error}: {_install_hint(extra)}") from None


def _install_hint(extra: str) -> str:
    """By the libraries' own names, since apex may have come from a clone, a wheel or a URL."""
    needed = (
        each.partition(";")[0] for each in metadata.requires("apex-replay") or () if f"extra == '{extra}'" in each
    )
    return f"the extra {extra!r} has it, so run `{shlex.join(['pip', 'install', *map(str.strip, needed)])}`"


def find_spec(env_id: str) -> gymnasium.envs.registration.EnvSpec:
    """Look an id up. It may come from Redis, so it is never taken for the name of a module to import."""
    _register(family(env_id))
    if env_id == REMOTE:
        raise UsageError(
            "with --env remote the environment is a client's, so there is none here. Name one with --env, "
            "or score the run with a client's greedy episodes"
        )
    if env_id not in gymnasium.registry:
        if env_id.startswith(OBJECT_PREFIX):
            raise UsageError(
                f"this run's environment is {env_id.removeprefix(OBJECT_PREFIX)[:200]}, an object given to apex.train: "
                "pass it again as `env`. For `apex eval`, register it in a module, and use --env MODULE:ID"
            )
        if env_id in (multi_agent := pettingzoo_specs()):
            return multi_agent[env_id]
        for optional in _FAMILIES.values():
            with suppress(UsageError):
                _register(optional)
        # ALE's older ids imply preprocessing of their own, which apex would silently replace.
        known = [name for name, spec in gymnasium.registry.items() if _is_usable(name, spec)]
        raise UnknownEnvError(str(unknown("environment", env_id, [*known, *multi_agent])))
    spec = gymnasium.registry[env_id]
    if not _is_usable(env_id, spec):
        raise UsageError(f"name Atari games as ALE does now, such as 'ALE/Pong-v5', not {env_id!r}")
    return spec


def is_built_in(env: EnvSettings) -> bool:
    """Whether it is free of the user's code. Then any process can build it, and any number of it."""
    entry_point = find_spec(env.id).entry_point
    is_known = isinstance(entry_point, str) and entry_point.partition(".")[0] in _KNOWN_PACKAGES
    return is_known and all(map(is_built_in_wrapper, env.wrappers))


def may_never_end(env: EnvSettings) -> bool:
    is_wrapped = any(entry.get("name") == "TimeLimit" for entry in env.wrappers)
    return not (env.max_episode_steps or find_spec(env.id).max_episode_steps or is_wrapped or family(env.id) != "other")


def make_envs(
    env: EnvSettings,
    atari: AtariSettings,
    *,
    seeds: list[int],
    threads: int = 1,
    render: bool = False,
    actor: int = 0,
    first_env: int = 0,
    stored: EnvironmentSpec | None = None,
    timed: bool = False,
    hindsight: Hindsight | None = None,
) -> VectorEnv:
    """One environment per seed. They are those from `first_env` on of this `actor`.

    A run whose `stored` spaces have no mask goes on without, though the environment has a method that gives one.
    A worker is the surest way out of a hang, so `timed` environments that have a `step_timeout` are put in one.
    """
    spec = find_spec(env.id)
    in_workers = not render and (env.workers or (timed and env.step_timeout) or needs_workers())
    if family(env.id) == "atari":
        from apex.envs.atari import AtariEnvs

        if unused := [name for name in _NOT_FOR_ATARI if getattr(env, name) != getattr(EnvSettings(), name)]:
            raise UsageError(
                f"env.{unused[0]} does not apply to Atari, which has the [atari] settings and actor.threads"
            )
        make = partial(
            AtariEnvs, spec.kwargs["game"], atari, max_steps=env.max_episode_steps, threads=threads, render=render
        )
        return ParallelEnvs(env, lambda _, seeds: make(seeds=seeds), seeds=seeds) if in_workers else make(seeds=seeds)

    asks_method = env.action_masks and (stored is None or stored.mask == "info")
    dropped = stored.dropped_wrappers if stored else None
    builder = Builder.of(env, render=render, actor=actor, asks_method=asks_method, hindsight=hindsight, dropped=dropped)
    if in_workers:
        idle_envs.close()
        by_id = partial(make_envs, replace(env, workers=0), atari, actor=actor, stored=stored, hindsight=hindsight)
        return ParallelEnvs(env, _for_workers(builder, by_id), seeds=seeds, first_env=first_env)
    return builder.envs(first_env, seeds, is_built_in=is_built_in(env))


def _for_workers(builder: "Builder", by_id: Callable[..., VectorEnv]) -> Callable[[int, list[int]], VectorEnv]:
    """A worker repeats the imports. It is also sent the builder if it can be, for what a script has registered."""
    imports, pickled = imported_so_far(), None
    try:
        pickled = cloudpickle.dumps(builder)
    except (TypeError, ValueError, RuntimeError, pickle.PicklingError) as error:
        if not imports:
            raise UsageError(
                f"{builder.settings.id} cannot be sent to a worker process ({error}): register it in a module, "
                "and name that with --import or `imports`"
            ) from None

    def make(first_env: int, seeds: list[int]) -> VectorEnv:
        import_user_code(imports)
        return pickle.loads(pickled).envs(first_env, seeds) if pickled else by_id(seeds=seeds, first_env=first_env)

    return make


@dataclass(frozen=True)
class Builder:
    """All that it takes to build an environment, in this process or in a worker."""

    settings: EnvSettings
    spec: gymnasium.envs.registration.EnvSpec
    wrappers: list[tuple[Callable[..., Env], dict[str, Any]]]
    _: KW_ONLY
    render: bool
    actor: int
    asks_method: bool
    hindsight: Hindsight | None = None
    dropped: tuple[str, ...] | None = None
    """The wrappers with running statistics that the run goes without. None for a new run, which looks for them."""

    @classmethod
    def of(cls, env: EnvSettings, **options: Any) -> "Builder":
        return cls(env, find_spec(env.id), [find_wrapper(entry, env.info_sum) for entry in env.wrappers], **options)

    def env(self, index: int) -> Env:
        built = self._build(index)
        try:
            return self._with_mask(without_statistics(built, self.dropped))
        except UsageError:
            close_all([built])
            raise

    def envs(self, first_env: int, seeds: list[int], *, is_built_in: bool = False) -> GymEnvs:
        dropped: set[str] = set()

        def build(index: int) -> Env:
            idle = idle_envs.take(self._recipe(first_env + index))
            env = self.env(first_env + index) if idle is None else idle
            dropped.update(dropped_wrappers(env))
            return env

        def release(envs: list[Env]) -> None:
            idle_envs.put({self._recipe(first_env + index): env for index, env in enumerate(envs)})

        were_tried = idle_envs.has(self._recipe(first_env + 1))
        if len(seeds) > 1 and not (is_built_in or were_tried):
            refuse_shared_simulator(self.settings, build)
        envs = GymEnvs(
            self.settings, build, seeds=seeds, release=release, is_built_in=is_built_in, hindsight=self.hindsight
        )
        envs.spaces = replace(envs.spaces, dropped_wrappers=tuple(sorted(dropped)))
        if self.hindsight and self.hindsight.is_probe and envs.spaces.has_goals:
            with ExitStack() as on_failure:
                on_failure.callback(envs.close)
                envs.spaces = replace(envs.spaces, has_goals=self.hindsight.is_borne_out(envs))
                on_failure.pop_all()
        return envs

    def _recipe(self, index: int) -> str:
        env = self.settings
        own = self.wrappers, self.render, self.actor, index
        return repr((env.id, env.kwargs, env.max_episode_steps, *own))

    def _with_mask(self, env: Env) -> Env:
        return MaskFromMethod.if_needed(env) if self.asks_method else env

    def _build(self, index: int) -> Env:
        refuse_withheld(self.settings.kwargs, self.settings.wrappers)
        env, spec, known = self.settings, self.spec, {"$actor": self.actor, "$env": index}
        options = _filled_in(env.kwargs, known, ListOrTuple) | ({"render_mode": "rgb_array"} if self.render else {})
        try:
            # Through the spec, since `make` would take some names for itself.
            create: Any = spec.entry_point if callable(spec.entry_point) else load_env_creator(str(spec.entry_point))
            spec = replace(spec, entry_point=as_gymnasium(create), kwargs=spec.kwargs | options)
            built = gymnasium.make(spec, env.max_episode_steps, True)
            if isinstance(built.unwrapped, MultiAgentEnv) and self.wrappers:
                raise UsageError("env.wrappers do not apply to PettingZoo: wrap it in the function that you register")
            has_mask = _observes_mask(built)
            for wrapper, arguments in self.wrappers:
                built = wrapper(self._with_mask(built), **_filled_in(arguments, known, list))
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            extra = next((name for name in ("box2d", "mujoco") if name in str(spec.entry_point)), None)
            hint = _install_hint(extra) if extra else error
            raise UsageError(f"{env.id} needs a library that is not installed: {hint}") from None
        except FAILURES as error:
            refuse_if_lasting(env.id, error)
            kind = UsageError if isinstance(error, TypeError) and "argument" in str(error) else ApexError
            cause = redact(f"{type(error).__name__}: {error}", env.kwargs, env.wrappers)
            raise kind(f"{env.id} could not be built: {cause}") from error
        if env.action_masks and has_mask and any(entry["name"] == "DelayObservation" for entry in env.wrappers):
            close_all([built])
            raise UsageError(f"DelayObservation would delay the observation's {MASK} too: give the mask in info")
        if env.action_masks and has_mask and not _observes_mask(built):
            close_all([built])
            raise UsageError(
                f"env.wrappers take the {MASK} out of the observation: leave it, or set env.action_masks=false"
            )
        return built


def _observes_mask(env: gymnasium.Env[Any, Any]) -> bool:
    seen = env.observation_space
    return may_be_masked(env.action_space) and isinstance(seen, gymnasium.spaces.Dict) and MASK in seen.spaces


def _filled_in(value: Any, known: dict[str, int], array: type[list[Any]]) -> Any:
    if isinstance(value, dict):
        return {key: _filled_in(inner, known, array) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return (array if isinstance(value, list) else tuple)(_filled_in(inner, known, array) for inner in value)
    return known.get(value, value) if isinstance(value, str) else value


def _is_usable(env_id: str, spec: gymnasium.envs.registration.EnvSpec) -> bool:
    return family(env_id) == "atari" or not str(spec.entry_point).startswith("ale_py")


def _register(name: Family) -> None:
    if name == "atari":
        import_extra("ale_py", "atari")
    elif name == "minatar" and "MinAtar/Breakout-v0" not in gymnasium.registry:
        import_extra("minatar.gym", "minatar").register_envs()
