"""From an environment's id to the environments themselves."""

import logging
import pickle
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator

from apex.config.schema import Tag
from apex.config.sections import AtariSettings, EnvSettings
from apex.core.arrays import Array
from apex.core.lazy import install_hint
from apex.core.spaces import MASK, EnvironmentSpec
from apex.envs.convert import ListOrTuple, may_be_masked
from apex.envs.failing import refuse_if_lasting
from apex.envs.goals import Hindsight
from apex.envs.gym import GymEnvs
from apex.envs.isolation import Env, close_all, close_idle_envs, idle_envs, import_user_code, imported_so_far, release
from apex.envs.layers import OBSERVATION_NORMALIZER, dropped_wrappers, without_statistics
from apex.envs.multi_agent import MultiAgentEnv, as_gymnasium
from apex.envs.parallel import ParallelEnvs
from apex.envs.registry import family, find_spec, is_built_in
from apex.envs.sharing import refuse_shared_simulator
from apex.envs.vector import LockstepEnvs
from apex.envs.watchdog import FAILURES, watchdog
from apex.envs.wrappers import MaskFromMethod, find_wrapper, is_built_in_wrapper
from apex.errors import ApexError, UsageError
from apex.run.withheld import redact, refuse_withheld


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
) -> LockstepEnvs:
    """One environment per seed. They are those from `first_env` on of this `actor`.

    A run whose `stored` spaces have no mask goes on without, though the environment has a method that gives one.
    A worker is the surest way out of a hang, so `timed` environments that have a `step_timeout` are put in one.
    """
    spec = find_spec(env.id)
    in_workers = not render and (env.workers or (timed and env.step_timeout) or watchdog.needs_workers)
    if family(env.id) == "atari":
        from apex.envs.atari import AtariEnvs

        if unused := env.given(Tag.NOT_FOR_ATARI):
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
        close_idle_envs()
        by_id = partial(make_envs, replace(env, workers=0), atari, actor=actor, stored=stored, hindsight=hindsight)
        return ParallelEnvs(env, _for_workers(builder, by_id), seeds=seeds, first_env=first_env)
    return builder.envs(first_env, seeds, is_built_in=is_built_in(env))


def _for_workers(builder: "Builder", by_id: Callable[..., LockstepEnvs]) -> Callable[[int, list[int]], LockstepEnvs]:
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

    def make(first_env: int, seeds: list[int]) -> LockstepEnvs:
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
            env = idle_envs().pop(self._recipe(first_env + index), None)
            if env is None:
                close_idle_envs()  # The new one may need their ports.
                env = self.env(first_env + index)
            dropped.update(dropped_wrappers(env))
            return env

        def keep(envs: list[Env]) -> None:
            release({self._recipe(first_env + index): env for index, env in enumerate(envs)})

        were_tried = self._recipe(first_env + 1) in idle_envs()
        if len(seeds) > 1 and not (is_built_in or were_tried):
            refuse_shared_simulator(self.settings, build)
        envs = GymEnvs(
            self.settings, build, seeds=seeds, release=keep, is_built_in=is_built_in, hindsight=self.hindsight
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
            hint = install_hint(extra) if extra else error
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


log = logging.getLogger(__name__)

_MOST_OBSERVATIONS, _MOST_SECONDS = 16, 1.0


def probe(
    env: EnvSettings,
    atari: AtariSettings,
    *,
    imports: Sequence[str] = (),
    stored: EnvironmentSpec | None = None,
    actor: int = 0,
) -> tuple[EnvironmentSpec, Array]:
    """Its spaces, and an observation or, if there are images to measure, a few consecutive ones.

    With `imports`, those are imported and the environment is built in a process that ends afterwards, so that nothing
    of the simulator is left in this one.
    """
    if imports:
        make = partial(_imported, imports, replace(env, workers=0), atari, stored)
        envs: LockstepEnvs = ParallelEnvs(env, make, seeds=[0])
    else:
        envs = make_envs(env, atari, seeds=[0], stored=stored, actor=actor, hindsight=Hindsight.probe())
    with closing(envs):
        spaces, seen = envs.spaces, [envs.observations[:1]]
        for path in spaces.left_out:
            log.warning("the observation's %r is text or empty, so the network does not see it", path)
        deadline, rng = time.monotonic() + _MOST_SECONDS, np.random.default_rng(0)
        while any(part.is_image for part in spaces.leaves) and len(seen) < _MOST_OBSERVATIONS:
            seen.append(envs.step(spaces.random_actions(envs.observations, rng)).observations[:1])
            if time.monotonic() > deadline:
                break
    return spaces, np.concatenate(seen, out=spaces.empty(len(seen)))


def _imported(
    imports: Sequence[str],
    env: EnvSettings,
    atari: AtariSettings,
    stored: EnvironmentSpec | None,
    _: int,
    seeds: list[int],
) -> LockstepEnvs:
    import_user_code(imports, seed=0)
    return make_envs(env, atari, seeds=seeds, stored=stored, hindsight=Hindsight.probe())


LIFE_LOST = "life_lost"
"""The key of `info` by which an Atari game under `atari.life_loss` tells a policy to begin afresh."""

_DISPENSABLE = ("StickyAction", "TimeLimit")
"""A policy plays no worse without these."""
_RESHAPING = (
    *("FilterObservation", "FlattenObservation", "GrayscaleObservation"),
    *("ReshapeObservation", "ResizeObservation", "TimeAwareObservation"),
)
"""Without these, an observation either means the same or does not fit."""


def hidden_differences(env: EnvSettings, spaces: EnvironmentSpec, *, sees_rewards: bool) -> str:
    """How a run's environment differs from the plain one, where no observation would show it. Empty if it does not.

    The text completes "this policy was trained".
    """
    if family(env.id) == "atari":
        return f"with apex's Atari settings ({spaces.actions} actions, and the maximum of the last two of 4 frames)"
    harmless = (*_DISPENSABLE, *_RESHAPING, *(() if sees_rewards else ("ClipReward",)))
    added = [entry["name"] for entry in env.wrappers if not (is_built_in_wrapper(entry) and entry["name"] in harmless)]
    dropped = [name for name in spaces.dropped_wrappers if sees_rewards or name == OBSERVATION_NORMALIZER]
    differences = []
    if added:
        differences.append(f"under {', '.join(added)}")
    if dropped:
        differences.append(f"without {', '.join(dropped)}")
    return " and ".join(differences)


def make_as_trained(env: EnvSettings, atari: AtariSettings, spaces: EnvironmentSpec) -> Any:
    """A Gymnasium environment, or a PettingZoo parallel one. Its frames are stacked only if it is an Atari game."""
    if family(env.id) == "atari":
        return _AtariGame(env, atari, spaces)
    asks_method = spaces.mask == "info"
    built: Env = Builder.of(env, render=False, actor=0, asks_method=asks_method, dropped=spaces.dropped_wrappers).env(0)
    return built.unwrapped.parallel if isinstance(built.unwrapped, MultiAgentEnv) else built


class _AtariGame(gymnasium.Env[Any, Any]):
    """One game on the emulator that actors use. An episode is a whole game, with all its lives."""

    def __init__(self, env: EnvSettings, atari: AtariSettings, spaces: EnvironmentSpec) -> None:
        if env.kwargs not in ({}, {"render_mode": None}, {"render_mode": "rgb_array"}):
            raise UsageError('the only argument that an Atari game takes is render_mode="rgb_array"')
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 15}
        self.render_mode = env.kwargs.get("render_mode")
        self.observation_space = gymnasium.spaces.Box(0, 255, spaces.shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(spaces.actions)
        self._name = find_spec(env.id).kwargs["game"]
        self._settings = atari
        self._max_steps = env.max_episode_steps
        self._games: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        from apex.envs.atari import AtariEnvs

        super().reset(seed=seed)
        self.close()
        seeds = [int(self.np_random.integers(2**31))]
        self._games = AtariEnvs(
            self._name, self._settings, seeds=seeds, max_steps=self._max_steps, threads=1, render=bool(self.render_mode)
        )
        return self._games.observations[0], {}

    def step(self, action: Any) -> Any:
        if self._games is None:
            raise gymnasium.error.ResetNeeded("call reset before step")
        step = self._games.step(np.array([action]))
        reward = float(step.rewards[0])
        if not step.episodes:
            return step.observations[0], reward, False, False, {LIFE_LOST: True} if step.terminated[0] else {}
        return step.next_observation(0), reward, bool(step.terminated[0]), bool(step.truncated[0]), {}

    def render(self) -> Any:
        return self._games.render() if self.render_mode else None

    def close(self) -> None:
        if self._games is not None:
            self._games.close()
            self._games = None
