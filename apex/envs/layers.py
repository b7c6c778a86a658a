"""The layers of a wrapped environment, and a look at what passes between them."""

from copy import deepcopy
from inspect import getattr_static
from typing import Any

import gymnasium

from apex.envs.closing import Env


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
        """A layer that is used again keeps its spy."""
        if not isinstance(spy := vars(layer).get("step"), cls):
            spy = vars(layer)["step"] = cls(layer, keys)
        spy.calls = 0
        return spy

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        observation, reward, terminated, *_ = returned = self._step(*arguments, **options)
        seen = observation if isinstance(observation, dict) else {}
        self.calls += 1
        self.parts = {key: deepcopy(seen[key]) for key in self._keys if key in seen}
        self.reward, self.terminated = deepcopy(reward), bool(terminated)
        return returned
