"""The environments that the runs in this folder were trained on. Their expected returns depend on every line."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete


class Reach(gymnasium.Env):
    """A goal environment with continuous actions, whose observations are far from 0."""

    observation_space = Dict({name: Box(90, 110, (2,)) for name in ("observation", "achieved_goal", "desired_goal")})
    action_space = Box(-2, 2, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._at, self._goal = self.np_random.uniform(95, 105, (2, 2)).astype(np.float32)
        self._steps = 0
        return self._observe(), {}

    def step(self, action):
        self._at = np.clip(self._at + action, 90, 110).astype(np.float32)
        self._steps += 1
        reward = float(self.compute_reward(self._at, self._goal, {}))
        return self._observe(), reward, False, self._steps == 8, {"is_success": reward > -2}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)

    def _observe(self):
        return {"observation": self._at.copy(), "achieved_goal": self._at.copy(), "desired_goal": self._goal.copy()}


class Panel(gymnasium.Env):
    """Pays for each of two levers that is set as shown. A mask forbids one position, and a helper takes step 3."""

    observation_space = Dict(shown=Box(0, 3000, (2,)), step=Discrete(7))
    action_space = MultiDiscrete([3, 4])

    def __init__(self, prize=1.0):
        self._prize = prize

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe()

    def step(self, action):
        self._steps += 1
        help_given = {}
        if self._steps == 3:
            action = self._shown
            help_given = {"intervene_action": action}
        right = int(np.sum(action == self._shown))
        observation, info = self._observe()
        return observation, self._prize * right, self._steps == 6, False, info | help_given | {"right": right}

    def _observe(self):
        self._shown = self.np_random.integers([3, 4])
        mask = np.arange(7) != (self._shown[0] + 1) % 3
        return {"shown": np.float32(1000 * self._shown), "step": self._steps}, {"action_mask": mask}


class Screen(gymnasium.Env):
    """Shows a black image. Only its spaces matter."""

    action_space = Discrete(4)

    def __init__(self, side):
        self.observation_space = Box(0, 255, (side, side, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.low.copy(), {}

    def step(self, action):
        return self.observation_space.low.copy(), 0.0, True, False, {}


for env in (Reach, Panel, Screen):
    gymnasium.register(f"Stored{env.__name__}-v0", env)
