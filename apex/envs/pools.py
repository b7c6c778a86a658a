"""What EnvPool needs beyond Gymnasium's `VectorEnv`: its ids, its seeds, and a way into another process."""

import importlib
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gymnasium.envs.registration import EnvSpec

from apex.core.lazy import import_extra
from apex.errors import UnknownEnvError, UsageError, unknown

ENVPOOL_PREFIX = "envpool/"

_NO_LIMIT = 2**31 - 1


@cache
def envpool_spec(env_id: str) -> EnvSpec:
    """Describe an id such as envpool/Hopper-v5 as Gymnasium's registry would."""
    envpool = import_extra("envpool", "envpool")
    task = env_id.removeprefix(ENVPOOL_PREFIX)
    if task not in envpool.list_all_envs():
        known = [ENVPOOL_PREFIX + name for name in envpool.list_all_envs()]
        raise UnknownEnvError(str(unknown("environment", env_id, known)))
    limit = envpool.make_spec(task).config.max_episode_steps
    return EnvSpec(
        ENVPOOL_PREFIX + task.replace("/", "."),
        vector_entry_point="envpool:make_gymnasium",
        max_episode_steps=limit if limit < _NO_LIMIT else None,
        kwargs={"task_id": task},
    )


def is_pool(simulator: object) -> bool:
    module = sys.modules.get("envpool.python.envpool")
    return module is not None and isinstance(simulator, module.EnvPoolMixin)


def check_pool(pool: Any) -> None:
    """Refuse a pool whose steps do not have one row for each environment."""
    if pool.is_async:
        raise UsageError("this EnvPool is asynchronous, and apex steps all of a pool at once: leave batch_size out")
    if pool.config["max_num_players"] > 1:
        raise UsageError("this EnvPool has several players in an environment, which apex does not support")
    with warnings.catch_warnings(action="ignore"):  # It makes its spaces on first use, and warns of their precision.
        _ = pool.observation_space, pool.action_space


def reseeded(pool: Any, seed: int) -> Any:
    """Close a pool, and return its like with this seed. A pool takes no seed once it is built."""
    spec = type(pool.spec)(pool.spec.config._replace(seed=seed % (_NO_LIMIT - pool.num_envs), env_seed=[]))
    fresh = type(pool)(spec)
    vars(fresh).update(vars(pool) | vars(fresh))  # Such as how it renders.
    pool.close()
    return fresh


def recipe_of(pool: Any) -> Callable[..., Any]:
    """Return a function that builds its like, and that can be pickled, as a pool cannot."""
    name = type(pool).__name__
    known = importlib.import_module("envpool.registration").registry.envpools.values()
    module = next(kinds["gymnasium"][0] for kinds in known if kinds["gymnasium"][1] == name)
    return partial(_build_pool, module, name, type(pool.spec).__name__, pool.config)


def _build_pool(module: str, name: str, spec_name: str, config: dict[str, Any]) -> Any:
    classes = vars(importlib.import_module(module))
    return classes[name](classes[spec_name](classes[spec_name].gen_config(**config)))
