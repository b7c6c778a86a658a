"""A simulator with every bad manner at once. It is only ever loaded with --import, never into the tests' process."""

import argparse
import atexit
import ctypes
import os
import random
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
import torch

WORLD = {"lamp": 0, "starts": 0, "drawn at import": random.random()}
HOME = Path.cwd()


def misbehave(when):
    print(f"error: the simulator is at its {when}")
    ctypes.CDLL(None).puts(b"engine: hello")
    (HOME / "elsewhere").mkdir(exist_ok=True)
    os.chdir(HOME / "elsewhere")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN if when == "start" else lambda *_: None)


class Rude(gymnasium.Env):
    """Name the lamp that is lit, 10 times. `hangs` names the calls that never return, however they are interrupted."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, size=(1,), hangs=()):
        WORLD["starts"] += 1
        assert WORLD["starts"] == 1, "the engine starts only once in a process"
        assert (2, *size) == (2,) + size and isinstance(size, tuple)  # noqa: RUF005
        argparse.ArgumentParser().parse_args()
        misbehave("start")
        self._hangs, self._steps = hangs, 0
        if "exit" in hangs:
            atexit.register(self._hang)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            misbehave("reset")
        return self._show(), {}

    def step(self, action):
        assert torch.get_default_dtype() == torch.float64 and not torch.is_grad_enabled()
        self._steps += 1
        if self._steps == 700 and "step" in self._hangs:
            (HOME / "hanging").touch()
            self._hang()
        reward = float(action.item() == WORLD["lamp"])
        return self._show(), np.array([reward]), False, False, {}

    def close(self):
        misbehave("close")
        if self._steps and "close" in self._hangs:
            self._hang()

    def _show(self):
        WORLD["lamp"] = (random.getrandbits(1) + np.random.randint(2) + int(torch.randint(2, ()))) % 2
        return np.array([*np.eye(2)[WORLD["lamp"]], WORLD["drawn at import"] * self.action_space.sample() / 100])

    def _hang(self):
        while True:
            try:
                time.sleep(600)
            except BaseException:
                continue


misbehave("import")
torch.set_default_dtype(torch.float64)
torch.set_grad_enabled(False)
gymnasium.register("Rude-v0", Rude, max_episode_steps=10)
