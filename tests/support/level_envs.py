"""An environment whose return tells how it was steered."""

import os
import time

import gymnasium
import numpy as np


class Levels(gymnasium.Env):
    """An episode has 5 steps, and returns minus the level that it was reset at, whatever is played."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, level=1, size=2, pause=0.0, fails_with=None):
        self.observation_space = gymnasium.spaces.Box(-1, 1, (size,))
        self.level = level
        self.breaks = False
        self._pause = pause
        self._fails_with = fails_with

    def harder(self, by=1):
        self.level += by

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps, self._level = 0, self.level
        return self._observe(), {}

    def step(self, action):
        time.sleep(self._pause)
        if self.breaks and action == 1:
            raise RuntimeError("it broke")
        if self._fails_with and self._fails_with in _command_lines_above():
            raise RuntimeError("the licence has run out")
        self._steps += 1
        return self._observe(), -self._level * (self._steps == 5), self._steps == 5, False, {}

    def _observe(self):
        return self.np_random.uniform(-1, 1, self.observation_space.shape).astype(np.float32)


def _command_lines_above():
    import psutil

    return [word for process in psutil.Process(os.getpid()).parents() for word in process.cmdline()]


gymnasium.register("Levels-v0", Levels, max_episode_steps=5)
