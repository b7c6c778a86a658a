"""Builds environments from their settings: a batch for a run, one to probe, or one as a policy was trained on it."""

import inspect
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from apex.config.schema import Tag
from apex.config.sections import AtariSettings, EnvSettings
from apex.core.arrays import Array
from apex.core.lazy import install_hint
from apex.core.spaces import MASK, EnvironmentSpec
from apex.envs.failing import refuse_if_lasting
from apex.envs.goals import Hindsight
from apex.envs.gym import GymEnvs
from apex.envs.gym_spaces import may_be_masked
from apex.envs.isolation import CodeBundle, Env, close_all, close_idle_envs, idle_envs, imported_so_far, release
from apex.envs.layers import OBSERVATION_NORMALIZER, dropped_wrappers, without_statistics
from apex.envs.lookalikes import ListOrTuple
from apex.envs.multi_agent import MultiAgentEnv
from apex.envs.native import NativeEnv
from apex.envs.parallel import ParallelEnvs
from apex.envs.registry import entry_point_of, family, find_spec, is_built_in
from apex.envs.sharing import refuse_shared_simulator
from apex.envs.steering import Steering
from apex.envs.vector import LockstepEnvs
from apex.envs.watchdog import FAILURES, watchdog
from apex.envs.wrappers import MaskFromMethod, find_wrapper, is_built_in_wrapper
from apex.errors import ApexError, UsageError
from apex.run.withheld import redact, refuse_withheld

log = logging.getLogger(__name__)

LIFE_LOST = "life_lost"
"""The key of `info` by which an Atari game under `atari.life_loss` tells a policy to begin afresh."""

_DISPENSABLE = ("StickyAction", "TimeLimit")
"""A policy plays no worse without these."""
_RESHAPING = (
    *("FilterObservation", "FlattenObservation", "GrayscaleObservation"),
    *("ReshapeObservation", "ResizeObservation", "TimeAwareObservation"),
)
"""Without these, an observation either means the same or does not fit."""
_PROBE_OBSERVATIONS = 16
_PROBE_SECONDS = 1.0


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
    room: int | None = None,
    steering: Steering | None = None,
) -> LockstepEnvs:
    """Build one environment per seed, here or in workers. They are those from `first_env` on of this `actor`.

    A native simulator is built once, with the first seed. Unless it takes `num_envs`, it has as many as it likes.
    A worker is the surest way out of a hang, so `timed` environments that have a `step_timeout` are put in one.
    `room` is as for `ParallelEnvs`, and the other arguments are those of `Builder`.
    """
    builder = Builder(env, atari, threads=threads, render=render, actor=actor, stored=stored, hindsight=hindsight)
    in_workers = env.workers or (timed and env.step_timeout) or watchdog.needs_workers
    if render or not in_workers:
        return builder.envs(first_env, seeds, steering)
    close_idle_envs()
    return ParallelEnvs(env, builder.bundle(), seeds=seeds, first_env=first_env, room=room, steering=steering)


class _Code(NamedTuple):
    """What the names in the settings stand for."""

    spec: EnvSpec
    wrappers: list[tuple[Callable[..., Env], dict[str, Any]]]
    is_built_in: bool


@dataclass(frozen=True)
class Builder:
    """All that it takes to build environments, in this process or in a worker."""

    settings: EnvSettings
    atari: AtariSettings = field(default_factory=AtariSettings)
    _: KW_ONLY
    threads: int = 1
    """For Atari's emulator."""
    render: bool = False
    actor: int = 0
    stored: EnvironmentSpec | None = None
    """The spaces of an existing run, which goes on with the mask and the wrappers that it has had."""
    hindsight: Hindsight | None = None

    @cached_property
    def _code(self) -> _Code:
        """Look the names up. Once that is done, the code is pickled with the builder."""
        settings = self.settings
        spec = find_spec(settings.id)
        unused = settings.given(Tag.NOT_FOR_ATARI)
        if unused and family(settings.id) == "atari":
            raise UsageError(
                f"env.{unused[0]} does not apply to Atari, which has the [atari] settings and actor.threads"
            )
        wrappers = [find_wrapper(entry, settings.info_sum) for entry in settings.wrappers]
        return _Code(spec, wrappers, is_built_in(settings))

    def bundle(self) -> CodeBundle:
        """Pack `envs` for a worker, with this process's imports, and if possible with what a script has registered."""
        imports = imported_so_far()
        code = self._code  # Looked up now, so that it is pickled too.
        try:
            return CodeBundle.of(self.envs, imports)
        except UsageError as error:
            if not imports:
                raise UsageError(
                    f"{code.spec.id} cannot be sent to a worker process ({error}): register it in a module, "
                    "and name that with --import or `imports`"
                ) from None
        return CodeBundle.of(replace(self).envs, imports)  # The copy has no code yet, and looks it up over there.

    def envs(self, first_env: int, seeds: list[int], steering: Steering | None = None) -> LockstepEnvs:
        """Build one environment per seed in this process, or take those that are idle."""
        if family(self.settings.id) == "atari":
            game = self._code.spec.kwargs["game"]
            from apex.envs.atari import AtariEnvs  # It needs an extra, which the look-up has checked for.

            limit = self.settings.max_episode_steps
            return AtariEnvs(game, self.atari, seeds=seeds, max_steps=limit, threads=self.threads, render=self.render)

        dropped: set[str] = set()

        def build(index: int) -> Env:
            env = idle_envs().pop(self._recipe(first_env + index), None)
            if isinstance(env, NativeEnv) and env.is_resizable and env.count != len(seeds):
                close_all([env])
                env = None
            if env is None:
                close_idle_envs()  # The new one may need their ports.
                env = self.env(first_env + index, count=len(seeds))
            dropped.update(dropped_wrappers(env))
            return env

        def keep(envs: list[Env]) -> None:
            if steering and steering.commands:  # They are no longer what their recipe says.
                close_all(envs)
            else:
                release({self._recipe(first_env + index): env for index, env in enumerate(envs)})

        is_trusted = self._code.is_built_in
        were_tried = self._recipe(first_env + 1) in idle_envs()
        if len(seeds) > 1 and not (is_trusted or were_tried or self.settings.native):
            refuse_shared_simulator(self.settings, build)
        envs = GymEnvs(
            self.settings,
            build,
            seeds=seeds,
            release=keep,
            is_built_in=is_trusted,
            hindsight=self.hindsight,
            steering=steering,
        )
        envs.spaces = replace(envs.spaces, dropped_wrappers=tuple(sorted(dropped)))
        if self.hindsight and self.hindsight.is_probe and envs.spaces.has_goals:
            try:
                envs.spaces = replace(envs.spaces, has_goals=self.hindsight.is_borne_out(envs))
            except BaseException:
                envs.close()
                raise
        return envs

    def env(self, index: int, *, count: int = 1) -> Env:
        """Build the Gymnasium environment that has this index in its actor, with its wrappers.

        A native simulator comes as a `NativeEnv`, with `count` environments if it can be told.
        """
        refuse_withheld(self.settings.kwargs, self.settings.wrappers)
        bare, wrapped = self._construct(index, count)
        if isinstance(bare, NativeEnv):
            return bare
        try:
            if self.settings.native:
                raise UsageError(f"env.native is set, but {self.settings.id} has no vector_entry_point: leave it out")
            if self.settings.action_masks and _observes_mask(bare):
                self._check_mask_is_kept(wrapped)
            known = self.stored.dropped_wrappers if self.stored else None
            return self._with_mask(without_statistics(wrapped, known))
        except UsageError:
            close_all([wrapped])
            raise

    def _construct(self, index: int, count: int) -> tuple[Env, Env]:
        """Run the user's constructors. Returns the environment without and with `env.wrappers`."""
        settings = self.settings
        spec, wrappers, _ = self._code
        placeholders = {"$actor": self.actor, "$env": index}
        kwargs = spec.kwargs | _filled_in(settings.kwargs, placeholders, ListOrTuple)
        if self.render:
            kwargs["render_mode"] = "rgb_array"
        try:
            entry_point = entry_point_of(spec, settings)
            create = entry_point if callable(entry_point) else load_env_creator(str(entry_point))
            limit = settings.max_episode_steps or spec.max_episode_steps
            is_resizable = "num_envs" not in kwargs and (self._has_vector_entry_point or _needs(create, "num_envs"))
            if is_resizable:
                kwargs["num_envs"] = count
            if self._has_vector_entry_point and spec.max_episode_steps:  # As `gymnasium.make_vec` does.
                kwargs.setdefault("max_episode_steps", limit)
            # The arguments go through the spec, since `make` would take some names for itself.
            own_spec = replace(spec, entry_point=_as_gymnasium(create), kwargs=kwargs)
            bare = wrapped = gymnasium.make(own_spec, settings.max_episode_steps, disable_env_checker=True)
            if isinstance(native := bare.unwrapped, NativeEnv):
                if wrappers:
                    close_all([native])
                    raise UsageError("env.wrappers do not apply to a VectorEnv: wrap it in a function of your own")
                native.is_resizable = is_resizable
                native.max_episode_steps = settings.max_episode_steps if self._has_vector_entry_point else limit
                return native, native
            if isinstance(bare.unwrapped, MultiAgentEnv) and wrappers:
                raise UsageError("env.wrappers do not apply to PettingZoo: wrap it in the function that you register")
            for wrapper, arguments in wrappers:
                wrapped = wrapper(self._with_mask(wrapped), **_filled_in(arguments, placeholders, list))
        except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
            extra = next((name for name in ("box2d", "mujoco") if name in str(spec.entry_point)), None)
            hint = install_hint(extra) if extra else error
            raise UsageError(f"{settings.id} needs a library that is not installed: {hint}") from None
        except FAILURES as error:
            refuse_if_lasting(settings.id, error)
            kind = UsageError if isinstance(error, TypeError) and "argument" in str(error) else ApexError
            cause = redact(f"{type(error).__name__}: {error}", settings.kwargs, settings.wrappers)
            raise kind(f"{settings.id} could not be built: {cause}") from error
        return bare, wrapped

    @property
    def _has_vector_entry_point(self) -> bool:
        spec = self._code.spec
        return entry_point_of(spec, self.settings) is spec.vector_entry_point

    def _check_mask_is_kept(self, wrapped: Env) -> None:
        if any(entry["name"] == "DelayObservation" for entry in self.settings.wrappers):
            raise UsageError(f"DelayObservation would delay the observation's {MASK} too: give the mask in info")
        if not _observes_mask(wrapped):
            raise UsageError(
                f"env.wrappers take the {MASK} out of the observation: leave it, or set env.action_masks=false"
            )

    def _with_mask(self, env: Env) -> Env:
        """Ask the method `action_masks` for a mask, unless the run has done without one in `info`."""
        is_wanted = self.stored is None or self.stored.mask == "info"
        return MaskFromMethod.if_needed(env) if self.settings.action_masks and is_wanted else env

    def _recipe(self, index: int) -> str:
        """What an environment is built from. An idle one with the same recipe can take its place."""
        settings = self.settings
        made = settings.id, settings.kwargs, settings.max_episode_steps, self._code.wrappers
        return repr((made, self._has_vector_entry_point, self.render, self.actor, index))


def _as_gymnasium(create: Callable[..., Any]) -> Callable[..., Env]:
    """Wrap an entry point that may give a `VectorEnv` or a PettingZoo environment, for `gymnasium.make`."""
    if isinstance(create, type) and issubclass(create, gymnasium.Env) and not issubclass(create, VectorEnv):
        return create

    def created(**options: Any) -> Any:
        env = create(**options)
        if isinstance(env, VectorEnv):
            return NativeEnv(env)
        return MultiAgentEnv(env) if not isinstance(env, gymnasium.Env) and hasattr(env, "possible_agents") else env

    if "render_modes" in (metadata := getattr(create, "metadata", {})):
        created.metadata = metadata  # type: ignore[attr-defined]
    return created


def _needs(create: Callable[..., Any], name: str) -> bool:
    """Whether it has this parameter, and no default for it."""
    with suppress(KeyError, TypeError, ValueError):
        return inspect.signature(create).parameters[name].default is inspect.Parameter.empty
    return False


def _observes_mask(env: Env) -> bool:
    seen = env.observation_space
    return may_be_masked(env.action_space) and isinstance(seen, gymnasium.spaces.Dict) and MASK in seen.spaces


def _filled_in(value: Any, placeholders: dict[str, int], list_type: type[list[Any]]) -> Any:
    """Replace the placeholders anywhere in an argument, and make each of its lists a `list_type`."""
    if isinstance(value, dict):
        return {key: _filled_in(inner, placeholders, list_type) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        filled = [_filled_in(inner, placeholders, list_type) for inner in value]
        return list_type(filled) if isinstance(value, list) else tuple(filled)
    return placeholders.get(value, value) if isinstance(value, str) else value


def probe(
    env: EnvSettings,
    atari: AtariSettings,
    *,
    imports: Sequence[str] = (),
    stored: EnvironmentSpec | None = None,
    actor: int = 0,
) -> tuple[EnvironmentSpec, Array]:
    """Return an environment's spaces, and an observation or, if there are images to measure, a few consecutive ones.

    With `imports`, those are imported and the environment is built in a process that ends afterwards, so that nothing
    of the simulator is left in this one.
    """
    if imports:
        builder = Builder(env, atari, stored=stored, actor=actor, hindsight=Hindsight.probe())
        code = replace(CodeBundle.of(builder.envs, imports), seed=0)
        envs: LockstepEnvs = ParallelEnvs(env, code, seeds=[0])
    else:
        envs = make_envs(env, atari, seeds=[0], stored=stored, actor=actor, hindsight=Hindsight.probe())
    with closing(envs):
        spaces = envs.spaces
        for path in spaces.left_out:
            log.warning("the observation's %r is text or empty, so the network does not see it", path)
        seen = [envs.observations[:1]]
        rng = np.random.default_rng(0)
        deadline = time.monotonic() + _PROBE_SECONDS
        while any(part.is_image for part in spaces.leaves) and len(seen) < _PROBE_OBSERVATIONS:
            seen.append(envs.step(spaces.random_actions(envs.observations, rng)).observations[:1])
            if time.monotonic() > deadline:
                break
    return spaces, np.concatenate(seen, out=spaces.empty(len(seen)))


def hidden_differences(env: EnvSettings, spaces: EnvironmentSpec, *, sees_rewards: bool) -> str:
    """How a run's environment differs from the plain one, where no observation would show it. Empty if it does not.

    The text completes "this policy was trained".
    """
    if family(env.id) == "atari":
        return f"with apex's Atari settings ({spaces.actions} actions, and the maximum of the last two of 4 frames)"
    harmless = [*_DISPENSABLE, *_RESHAPING]
    if not sees_rewards:
        harmless.append("ClipReward")
    added = [entry["name"] for entry in env.wrappers if not (is_built_in_wrapper(entry) and entry["name"] in harmless)]
    dropped = [name for name in spaces.dropped_wrappers if sees_rewards or name == OBSERVATION_NORMALIZER]
    differences = []
    if added:
        differences.append(f"under {', '.join(added)}")
    if dropped:
        differences.append(f"without {', '.join(dropped)}")
    return " and ".join(differences)


def make_as_trained(env: EnvSettings, atari: AtariSettings, spaces: EnvironmentSpec) -> Any:
    """Build a Gymnasium environment, a `VectorEnv` or a PettingZoo one. Only an Atari game's frames are stacked."""
    if family(env.id) == "atari":
        return _AtariGame(env, atari, spaces)
    built = Builder(env, stored=spaces).env(0)
    if isinstance(built, NativeEnv):
        return built.simulator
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
        plain = EnvSettings(find_spec(env.id).id, max_episode_steps=env.max_episode_steps)
        self._builder = Builder(plain, atari, render=bool(self.render_mode))
        self._games: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        self.close()
        self._games = self._builder.envs(0, seeds=[int(self.np_random.integers(2**31))])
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
