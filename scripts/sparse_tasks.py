"""Tasks for `scripts.learning` that pay rarely. Give this file to `--import`, or run it to record Lock five times."""

import sys

import gymnasium
import numpy as np
from gymnasium import spaces

import apex


class BitFlip(gymnasium.Env):
    """Flip one bit a step, until all match the goal (Andrychowicz et al., 2017). Each step before that pays -1."""

    def __init__(self, bits: int = 20) -> None:
        names = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({name: spaces.MultiBinary(bits) for name in names})
        self.action_space = spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        return self._observation(), {}

    def step(self, action: int) -> tuple:
        self._bits[action] ^= 1
        reward = self.compute_reward(self._bits, self._goal, {})
        return self._observation(), reward, reward == 0, False, {"is_success": reward == 0}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: dict) -> float:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def compute_terminated(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: dict) -> bool:
        return achieved_goal.tobytes() == desired_goal.tobytes()

    def _observation(self) -> dict[str, np.ndarray]:
        return {"observation": self._bits.copy(), "achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}


class Lock(gymnasium.Env):
    """A combination lock of 15 places with 4 digits each. A wrong digit ends the episode, and only the last place pays.

    Random play opens it once in a billion tries. With the chance `watched`, a helper corrects a wrong digit.
    """

    CODE = np.random.default_rng(0).integers(4, size=15).tolist()
    observation_space = spaces.Discrete(len(CODE) + 1)
    action_space = spaces.Discrete(4)

    def __init__(self, watched: float = 0.0) -> None:
        self._watched = watched

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._place = 0
        return 0, {}

    def step(self, action: int) -> tuple:
        right, info = self.CODE[self._place], {}
        if action != right and self.np_random.random() < self._watched:
            action = info["intervene_action"] = right
        self._place += 1
        is_open = action == right and self._place == len(self.CODE)
        return self._place, float(is_open), is_open or action != right, False, info


class Unreported(gymnasium.Wrapper):
    """The helper takes over as before, but the run is told only that it did, as `helped`, and not with which action."""

    def step(self, action: int) -> tuple:
        *results, info = self.env.step(action)
        return *results, {"helped": "intervene_action" in info}


gymnasium.register("BitFlip-v0", BitFlip, max_episode_steps=20)
gymnasium.register("Lock-v0", Lock)
apex.register_wrapper("Unreported", Unreported)

if __name__ == "__main__":
    with apex.Recorder(Lock(), sys.argv[1]) as env:
        for _ in range(5):
            env.reset()
            for digit in Lock.CODE:
                env.step(digit)
