"""The wrappers that settings can name. Settings may come from Redis, so a name is looked up and never imported."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium

from apex.store.errors import UsageError, suggest

Env = gymnasium.Env[Any, Any]


class ActionRepeat(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Takes each action `times` times, or until the episode ends, and sums the rewards."""

    def __init__(self, env: Env, times: int) -> None:
        if not isinstance(times, int) or times < 1:
            raise ValueError(f"times must be a whole number of at least 1, not {times!r}")
        super().__init__(env)
        self._times = times

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


# Those of Gymnasium that take plain data, write no files, and keep no statistics that actors would not share.
_GYMNASIUM = (
    *("ClipReward", "DelayObservation", "DiscretizeAction", "FilterObservation", "FlattenObservation"),
    *("GrayscaleObservation", "MaxAndSkipObservation", "RescaleObservation", "ReshapeObservation"),
    *("ResizeObservation", "StickyAction", "TimeAwareObservation", "TimeLimit"),
)
_WRAPPERS: dict[str, Callable[..., Env]] = {
    "ActionRepeat": ActionRepeat,
    **{name: getattr(gymnasium.wrappers, name) for name in _GYMNASIUM if hasattr(gymnasium.wrappers, name)},
}
BUILT_IN_WRAPPERS = frozenset(_WRAPPERS)


def register_wrapper(name: str, wrapper: Callable[..., Env]) -> None:
    """Let `env.wrappers` name a function or class that takes an environment and keyword arguments."""
    if name in BUILT_IN_WRAPPERS:
        raise UsageError(f"apex has a wrapper named {name!r} itself: choose another name")
    _WRAPPERS[name] = wrapper


def find_wrapper(entry: dict[str, Any]) -> tuple[Callable[..., Env], dict[str, Any]]:
    """The wrapper that an entry of `env.wrappers` names, and its arguments. TOML's arrays become tuples."""
    if not isinstance(name := entry.get("name"), str):
        raise UsageError(
            f'each of env.wrappers needs a name, as in {{name = "ActionRepeat", times = 4}}, unlike {entry}'
        )
    if name not in _WRAPPERS:
        raise UsageError(
            f"unknown wrapper {name!r}: {suggest(name, _WRAPPERS)}. "
            "If your own code registers it, load that with --import MODULE"
        )
    arguments = {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}
    del arguments["name"]
    return _WRAPPERS[name], arguments
