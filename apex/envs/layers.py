"""Looks into the layers of a wrapped environment: at what passes between them, and for running statistics.

Each copy of an environment would have statistics of its own, and no checkpoint would hold them. Gymnasium's two
normalising wrappers are therefore left out, since apex normalises by itself. Any other is found by its behaviour, and
refused.
"""

import time
import warnings
from collections import deque
from collections.abc import Collection, Sequence
from copy import deepcopy
from inspect import getattr_static
from numbers import Number
from typing import Any

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from apex.envs.gym_spaces import map_floats
from apex.envs.isolation import Env, Generators, keeping_generators
from apex.envs.watchdog import FAILURES
from apex.errors import UsageError

OBSERVATION_NORMALIZER = NormalizeObservation.__name__
REWARD_NORMALIZER = NormalizeReward.__name__

_DROPPED = "_apex_dropped_wrappers"
_HISTORY, _PAUSE, _COMPARED = 128, 16, 4
"""The steps of a trial's three episodes. What a wrapper merely forgot to reset has faded by the last."""
_SECONDS_PER_TRIAL = 2.0
_PLAIN = (type(None), Number, np.generic, np.ndarray, np.dtype, np.random.Generator, gymnasium.Space)
_BOOKKEEPING = ("env", "_cached_spec", "_metadata", "_saved_kwargs")


def layers_of(env: Env) -> list[Env]:
    """The wrappers from the outermost, and then the environment itself."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return layers


def owner_of(env: Env, attribute: str) -> Env:
    """The outermost layer that has the attribute itself, and does not merely forward it."""
    return next((layer for layer in layers_of(env) if getattr_static(layer, attribute, None)), env.unwrapped)


def has_plain_step(wrapper: Env) -> bool:
    """Whether its `step` is known to neither rescale nor reshape the observation or the reward."""
    step = type(wrapper).step
    if step in (gymnasium.Wrapper.step, gymnasium.ActionWrapper.step):
        return True
    return step.__module__.startswith(("gymnasium.wrappers.common", "gymnasium.wrappers.rendering", "apex."))


class StepSpy:
    """Takes the place of a layer's `step`, and notes what that returns before any wrapper can change it."""

    def __init__(self, layer: Env, keys: tuple[str, ...]) -> None:
        """`keys` are the parts of a Dict observation that are noted."""
        self.calls = 0
        self.parts: dict[str, Any] = {}
        self.reward: Any = None
        self.terminated = False
        self._keys = keys
        self._step = layer.step

    @classmethod
    def on(cls, layer: Env, keys: tuple[str, ...]) -> "StepSpy":
        """Put a spy on `layer`. A layer that is used again keeps the one that it has."""
        spy = vars(layer).get("step")
        if not isinstance(spy, cls):
            spy = vars(layer)["step"] = cls(layer, keys)
        spy.calls = 0
        return spy

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        observation, reward, terminated, *_ = returned = self._step(*arguments, **options)
        seen = observation if isinstance(observation, dict) else {}
        self.calls += 1
        self.parts = {key: deepcopy(seen[key]) for key in self._keys if key in seen}
        self.reward = deepcopy(reward)
        self.terminated = bool(terminated)
        return returned


def without_statistics(env: Env, known: Collection[str] | None) -> Env:
    """Take Gymnasium's normalising wrappers out. Raises `UsageError` for statistics that cannot be taken out.

    `known` names the wrappers that an existing run goes without. Then nothing else is changed or refused.
    """
    *wrappers, base = layers_of(env)
    kept: list[Any] = []
    dropped = []
    for wrapper in wrappers:
        name = type(wrapper).__name__
        if _is_normalizer(wrapper) and (known is None or name in known):
            if blocking := next((outer for outer in kept if not _passes_on(outer, name)), None):
                raise _refusal(name, f", and {type(blocking).__name__} around it relies on them", "both")
            dropped.append(name)
        elif known is None and _keeps_statistics(wrapper):
            raise _refusal(name, "", "it")
        else:
            kept.append(wrapper)
    if not dropped:
        return env
    for outer, inner in zip(kept, [*kept[1:], base], strict=False):
        outer.env = inner
    setattr(base, _DROPPED, tuple(sorted(dropped)))
    return kept[0] if kept else base


def refuse_vector_statistics(simulator: Any) -> None:
    """Raise if Gymnasium's normalising wrappers are around a vector environment, or around those that it steps."""
    layers = [simulator]
    while isinstance(layers[-1], gymnasium.vector.VectorWrapper):
        layers.append(layers[-1].env)
    if isinstance(layers[-1], gymnasium.vector.SyncVectorEnv):
        layers += layers_of(layers[-1].envs[0])
    for layer in layers:
        if vars(layer).get("_update_running_mean"):
            raise _refusal(type(layer).__name__, "", "it")


def dropped_wrappers(env: Env) -> tuple[str, ...]:
    """The names of those that `without_statistics` has taken out."""
    return vars(layers_of(env)[-1]).get(_DROPPED, ())  # type: ignore[no-any-return]


def _refusal(name: str, complication: str, which: str) -> UsageError:
    return UsageError(
        f"the wrapper {name} carries statistics from one episode into the next{complication}. Each copy of the "
        "environment would have its own and no checkpoint would hold them, so a policy would not play as it was "
        f"trained. Remove {which}, since apex normalises observations and rewards by itself, or use fixed statistics"
    )


def _is_normalizer(wrapper: Any) -> bool:
    """Whether it is one of Gymnasium's two. A subclass may do more, and frozen statistics are alike in every copy."""
    return type(wrapper) in (NormalizeObservation, NormalizeReward) and wrapper.update_running_mean


def _passes_on(wrapper: Env, normalizer: str) -> bool:
    """Whether this wrapper does the same with and without that normaliser inside it."""
    unconcerned = gymnasium.RewardWrapper if normalizer == OBSERVATION_NORMALIZER else gymnasium.ObservationWrapper
    return has_plain_step(wrapper) or type(wrapper).step is unconcerned.step


def _keeps_statistics(wrapper: Any) -> bool:
    """Whether the observations or rewards that it gives depend on those of episodes long past.

    Copies of it play made-up episodes, so the simulator takes no step. Noise, a schedule and a bonus for new states
    do not count. One that could reach outside itself, or that needs the real environment, is not tried.
    """
    state = [value for name, value in vars(wrapper).items() if name not in _BOOKKEEPING]
    if has_plain_step(wrapper) or not _is_plain_data(state):
        return False
    try:
        with keeping_generators() as generators, warnings.catch_warnings(action="ignore"):
            seen, paid = _trial(wrapper, generators, observation_seed=0, reward_seed=0)
            seen_again, paid_again = _trial(wrapper, generators, observation_seed=0, reward_seed=0)
            other_seen, _ = _trial(wrapper, generators, observation_seed=1, reward_seed=0)
            _, other_paid = _trial(wrapper, generators, observation_seed=0, reward_seed=1)
    except FAILURES:
        return False
    follows_observations = _is_close(seen, seen_again) and not _is_close(seen, other_seen)
    follows_rewards = _is_close(paid, paid_again) and not _is_close(paid, other_paid)
    return follows_observations or follows_rewards


def _is_plain_data(value: Any, depth: int = 6) -> bool:
    """Whether it holds only numbers and words, and so no function, handle, path or address."""
    if isinstance(value, _PLAIN):
        return True
    if isinstance(value, str):
        return value.isidentifier()
    if isinstance(value, dict):
        value = list(value.values())
    elif not isinstance(value, list | tuple | set | deque):
        if isinstance(value, gymnasium.Env) or not getattr(value, "__dict__", None) or hasattr(value, "__name__"):
            return False
        value = list(vars(value).values())
    return depth > 0 and all(_is_plain_data(inner, depth - 1) for inner in value)


def _trial(wrapper: Any, generators: Generators, *, observation_seed: int, reward_seed: int) -> tuple[Any, Any]:
    """Play three episodes through a copy, the first with these seeds. Returns the last's observations and rewards."""
    generators.install()
    source = _MadeUp(wrapper.env)
    copy = deepcopy(wrapper, {id(wrapper.env): source})
    actions = deepcopy(wrapper.action_space)
    actions.seed(0)
    deadline = time.monotonic() + _SECONDS_PER_TRIAL
    for length, seeds in ((_HISTORY, (observation_seed, reward_seed)), (_PAUSE, (2, 2)), (_COMPARED, (3, 3))):
        source.begin(*seeds)
        copy.reset(seed=0)
        steps = []
        for _ in range(length):
            steps.append(deepcopy(copy.step(actions.sample())[:2]))
            if time.monotonic() > deadline:
                raise TimeoutError
    return [observation for observation, _ in steps], [reward for _, reward in steps]


class _MadeUp(gymnasium.Env[Any, Any]):
    """Gives random observations and rewards, in the spaces of another environment."""

    def __init__(self, like: Env) -> None:
        self.observation_space = deepcopy(like.observation_space)
        self.action_space = deepcopy(like.action_space)

    def begin(self, observation_seed: int, reward_seed: int) -> None:
        self.observation_space.seed(observation_seed)
        self.action_space.seed(0)
        self._rewards = np.random.default_rng(reward_seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        return self._observation(), {}

    def step(self, action: Any) -> Any:
        return self._observation(), self._rewards.normal(), False, False, {}

    def _observation(self) -> Any:
        """Draw one of moderate size. Some spaces reach the largest float, where statistics would overflow."""
        sample = self.observation_space.sample()
        return map_floats(lambda values, _: np.fmod(values, 999_983), sample, self.observation_space)


def _is_close(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(_is_close(inner, other.get(key)) for key, inner in one.items())
    if isinstance(one, Sequence) and not isinstance(one, str):
        return all(map(_is_close, one, other))
    if np.asarray(one).dtype.kind != "f":
        return np.array_equal(one, other)
    return np.shape(one) == np.shape(other) and np.allclose(one, other, rtol=1e-4, atol=0, equal_nan=True)
