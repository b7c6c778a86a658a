"""An environment that gets stuck in every way that a simulator can."""

import ctypes
import pdb
import time
from pathlib import Path

import gymnasium
import numpy as np


def deadlock(library):
    """No signal ends this wait."""
    mutex = ctypes.create_string_buffer(128)
    library.pthread_mutex_lock(mutex)
    library.pthread_mutex_lock(mutex)


def get_stuck(how):
    match how:
        case "python":
            while True:
                time.sleep(600)
        case "c":
            deadlock(ctypes.CDLL(None))
        case "lock":
            deadlock(ctypes.PyDLL(None))
        case "input":
            input()
        case "breakpoint":
            pdb.Pdb(nosigint=True, readrc=False).set_trace()
        case "person":
            while not Path("ready").exists():
                time.sleep(0.01)


class Stuck(gymnasium.Env):
    """Gets stuck once in a folder, `how` and in the `call` that it is told, when it has taken `after` steps.

    Its episodes have 5 steps that pay 1.
    """

    observation_space = gymnasium.spaces.Box(0, 5, (1,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, how="python", call="step", after=0, always=False):
        self._how, self._call, self._after, self._always = how, call, after, always
        self._steps = 0
        self._enter("build")

    def reset(self, *, seed=None, options=None):
        self._enter("reset")
        self._t = 0
        return np.float32([0]), {}

    def step(self, action):
        self._enter("step")
        self._t += 1
        self._steps += 1
        return np.float32([self._t]), 1.0, self._t == 5, False, {}

    def _enter(self, call):
        if call == self._call and self._steps >= self._after and (self._always or not Path("stuck").exists()):
            Path("stuck").touch()
            get_stuck(self._how)


gymnasium.register("Stuck-v0", Stuck)
