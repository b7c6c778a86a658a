"""Environments whose right answers are known. Processes load this file with --import."""

import ctypes
import os
import secrets
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

EPISODE_IDS = 1 << 50


class Counting(gymnasium.Env):
    """Shows (episode, t) and pays t + 1. The episode's id decides its length, and whether it ends by a time limit.

    It is as untidy as real environments: it reuses its buffer, and numbers its actions from 5.
    """

    observation_space = Box(0, np.inf, (3,), np.float64)
    action_space = Discrete(2, start=5)

    def __init__(self, pause=0.0):
        self._buffer, self._pause = np.zeros(3), pause

    def reset(self, *, seed=None, options=None):
        self._episode, self._t = secrets.randbelow(EPISODE_IDS), 0
        return self._show(action=5), {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self._pause and self._t % 4 == 0:
            time.sleep(4 * self._pause)
        self._t += 1
        over = self._t == episode_length(self._episode)
        terminal = is_terminal(self._episode)
        return self._show(action), float(self._t), over and terminal, over and not terminal, {}

    def _show(self, action):
        self._buffer[:] = self._episode / EPISODE_IDS, self._t, action - 5
        return self._buffer


def episode_length(episode):
    return 1 + episode % 41


def is_terminal(episode):
    return episode % 2 == 0


class Troubled(Counting):
    """Has the trouble that a file named `trouble` in the current folder asks for: once, or `always`."""

    def step(self, action):
        try:
            trouble = Path("trouble").read_text()
            if trouble and not trouble.startswith("always "):
                Path("trouble").unlink()
        except FileNotFoundError:
            trouble = ""
        match trouble.removeprefix("always "):
            case "raise":
                raise RuntimeError("the simulator crashed")
            case "hang":
                time.sleep(600)
            case "hang with the lock":
                ctypes.PyDLL(None).sleep(600)
            case "die":
                os._exit(139)
            case "slow":
                ctypes.PyDLL(None).sleep(20)
        return super().step(action)


class Corridor(gymnasium.Env):
    """Each of 6 steps shows which of 3 doors leads on. Only the last pays, so random play earns 1 / 729."""

    observation_space = Box(0, 1, (4,), np.float32)
    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return self._show(), {}

    def step(self, action):
        right = action == self._door
        self._t += 1
        return self._show(), float(right and self._t == 6), bool(not right or self._t == 6), False, {}

    def _show(self):
        self._door = self.np_random.integers(3)
        return np.array([*np.eye(3)[self._door], self._t / 6], np.float32)


class Gated(gymnasium.Env):
    """Every kind of observation. One action of three is illegal at each step, and taking it raises."""

    observation_space = Dict(
        camera=Box(0, 255, (6, 6, 3), np.uint8),
        sensors=Tuple((Discrete(3, start=2), MultiDiscrete([2, 4]), Dict(lamps=MultiBinary(2), speed=Box(0, 9, ())))),
    )
    action_space = Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return self._show()

    def step(self, action):
        assert self._mask[action - 1], "an illegal action"
        self._t += 1
        observation, info = self._show()
        return observation, float(action), False, self._t == 5, info | {"parts": {"t": self._t}, "won": True}

    def _show(self):
        self._mask = np.arange(3) != self.np_random.integers(3)
        sensors = 2 + self._t % 3, [self._t % 2, 3], {"lamps": [0, 1], "speed": self._t}
        return {"camera": np.full((6, 6, 3), self._t), "sensors": sensors}, {"action_mask": self._mask.astype(np.int8)}


def gated_onnx_inputs(observation, info, t):
    """What an exported policy takes at step t of Gated, with a stack of two frames."""
    first, second, third = observation["sensors"]
    return {
        "camera": np.full((1, 6, 6, 3, 2), [max(0, t - 1), t], np.uint8).transpose(0, 4, 1, 2, 3),
        "sensors/0": np.int64([first]),
        "sensors/1": np.int64([second]),
        "sensors/2/lamps": np.int8([third["lamps"]]),
        "sensors/2/speed": np.float32([third["speed"]]),
        "action_mask": np.bool([info["action_mask"]]),
    }


class Aim(gymnasium.Env):
    """Pays for a shot near the goal that it shows. An action outside its Box raises, and it overwrites any other."""

    observation_space = Dict(goal=Discrete(2), camera=Box(0, 255, (4, 4, 1), np.uint8))
    action_space = Box(np.array([0.1, -3]), np.array([0.7, -1]), dtype=np.float64)
    goals = np.array([[0.25, -1.5], [0.55, -2.5]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return self._show(), {"action_mask": [0, 1]}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == np.float64
        miss = np.abs((action - self.goals[self._goal]) / [0.3, 1]).sum()
        action[:] = np.nan
        self._t += 1
        return self._show(), 1 - miss, False, self._t == 4, {"action_mask": [0, 1]}

    def _show(self):
        self._goal = self.np_random.integers(2)
        return {"goal": self._goal, "camera": np.full((4, 4, 1), self._t, np.uint8)}


class Valve(gymnasium.Env):
    """Pays for an action on the side of 0 that its first reading is on. The second reading never varies."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, unit=1.0, offset=0.0, reward=1.0, is_box=False):
        self._unit, self._offset, self._reward = unit, offset, reward
        self.action_space = Box(-1, 1, ()) if is_box else Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return self._show(), {}

    def step(self, action):
        reward, self._t = self._reward * float(action * np.sign(self._reading)), self._t + 1
        return self._show(), reward, False, self._t == 10, {}

    def _show(self):
        self._reading = self.np_random.uniform(-1, 1)
        return np.float32([self._reading, 3]) * np.float32(self._unit) + np.float32(self._offset)


class Spiky(Valve):
    """Once in 2,000 steps, a sensor's glitch pays a million."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 1e6 if self.np_random.random() < 5e-4 else reward, *rest


class Console(gymnasium.Env):
    """Pays for each control that is set as it shows, so 4 at best. One wrong gear is illegal, and raises."""

    action_space = Dict(gear=Discrete(3, start=1), rest=Tuple((MultiDiscrete([2, 4], start=[-1, 5]), MultiBinary(1))))
    observation_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._t = 0
        return self._show()

    def step(self, action):
        assert self.action_space.contains(action) and action["gear"] != self._shown["gear"] % 3 + 1
        right, self._t = np.equal(*map(console_numbers, (action, self._shown))).sum(), self._t + 1
        observation, info = self._show()
        return observation, float(right), False, self._t == 5, info

    def _show(self):
        gear, first, second, switch = self.np_random.integers([1, -1, 5, 0], [4, 1, 9, 2])
        self._shown = {"gear": gear, "rest": (np.array([first, second]), np.int8([switch]))}
        free = (np.ones(2, np.int8), np.ones(4, np.int8)), np.int8([2])
        return self._shown, {"action_mask": {"gear": np.int8(np.arange(3) != gear % 3), "rest": free}}


def console_numbers(action):
    return np.hstack([action["gear"], *action["rest"]])


class Lathe(gymnasium.Env):
    """Shows one of two jobs, which each want a tool and a depth. An episode is one step, and pays 2 at best."""

    observation_space = Discrete(2)
    action_space = Dict(depth=Box(10, 20, (1,)), tool=Discrete(3, start=5))
    jobs = (7, 12), (5, 18)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._job = self.np_random.integers(2)
        return self._job, {}

    def step(self, action):
        assert self.action_space.contains(action)
        tool, depth = self.jobs[self._job]
        return self._job, (action["tool"] == tool) + 1 - abs(action["depth"][0] - depth) / 5, True, False, {}


for env in (Counting, Troubled, Corridor, Gated, Aim, Valve, Spiky, Console, Lathe):
    if f"{env.__name__}-v0" not in gymnasium.registry:
        gymnasium.register(f"{env.__name__}-v0", env)
