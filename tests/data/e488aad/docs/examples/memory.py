"""Two tasks that take memory.

apex train --import examples/memory.py --env Cue-v0 --preset r2d2-small
apex train --import examples/memory.py --env BlindCartPole-v0 --preset r2d2-small
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformObservation


class Cue(gymnasium.Env[np.ndarray, int]):
    """Shows left or right once, and asks for it `delay` steps later. The right answer pays 1, and nothing else does."""

    observation_space = Box(-1, 1, (2,), np.float32)
    action_space = Discrete(2)

    def __init__(self, delay: int = 20) -> None:
        self._delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._step = int(self.np_random.integers(2)), 0
        return np.array([2 * self._cue - 1, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        is_answer = self._step == self._delay
        self._step += 1
        asks = self._step == self._delay
        return np.array([0, asks], np.float32), float(is_answer and action == self._cue), is_answer, False, {}


def blind_cartpole(**options: Any) -> gymnasium.Env[np.ndarray, int]:
    """CartPole-v1 with the cart's position and the pole's angle, but neither velocity."""
    env = gymnasium.make("CartPole-v1", **options)
    return TransformObservation(env, lambda state: state[::2], Box(-np.inf, np.inf, (2,), np.float32))


gymnasium.register("Cue-v0", Cue)
gymnasium.register("BlindCartPole-v0", blind_cartpole)
