"""SBX, which is Stable-Baselines3 in JAX."""

from functools import cache, partial
from importlib.metadata import version
from typing import Any

from serving import serve
from timing import rate
from zoo import race


@cache
def _filled(env: str, items: int, width: int) -> Any:
    from sbx import DQN

    return DQN("MlpPolicy", env, learning_starts=items, policy_kwargs={"net_arch": [width, width]}, seed=0).learn(items)


def updates(env: str, items: int, width: int, batch_size: int, per_call: int, seconds: float) -> float:
    """SBX runs all the updates of one call in one compiled loop, and the call returns when they are done."""
    train = partial(_filled(env, items, width).train, batch_size=batch_size, gradient_steps=per_call)
    return per_call * rate(train, seconds)


serve(version("sbx-rl"), race=partial(race, "sbx"), updates=updates)
