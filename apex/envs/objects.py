"""Gives an environment's class, or a function that makes one, an id for the length of a call."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from apex.envs.settings import OBJECT_PREFIX
from apex.errors import UsageError

EnvSource = str | Callable[..., Any]

_registry_lock = threading.RLock()
"""Calls on several threads may give different objects one id, so they take turns."""


@contextmanager
def named(env: EnvSource | None) -> Iterator[str | None]:
    """The id comes from the object's name, so a resume with the same class or function finds the same id."""
    with _registry_lock:
        if env is None or isinstance(env, str):
            yield env
            return
        if not callable(env) or isinstance(env, gymnasium.Env):
            raise UsageError(
                f"env is {str(env)[:100]}, but each actor builds environments of its own: pass an id, a class, "
                "or a function that makes one, such as `lambda: MyEnv(size=5)`"
            )
        name = getattr(getattr(env, "func", env), "__name__", type(env).__name__)
        env_id = OBJECT_PREFIX + (re.sub(r"\W", "", name) or "env")
        earlier, gymnasium.registry[env_id] = gymnasium.registry.get(env_id), EnvSpec(env_id, env)
        try:
            yield env_id
        finally:
            del gymnasium.registry[env_id]
            if earlier:
                gymnasium.registry[env_id] = earlier
