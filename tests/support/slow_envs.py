"""Simulators that are slow, scarce or shared. What they have in common with other processes lies in a `folder`."""

import fcntl
import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np


class Counter(gymnasium.Env):
    """Shows its `index`, the steps of its episode, and the sum of their actions. An episode has `length` steps."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (3,))
    action_space = gymnasium.spaces.Discrete(5)

    def __init__(self, folder="", index=0, wait=0.0, length=10):
        self.folder, self.index, self.wait, self.length = Path(folder), index, wait, length

    def reset(self, *, seed=None, options=None):
        self.state = np.array([self.index, 0, 0], np.float32)
        return self.state, {}

    def step(self, action):
        self.state = self.solve(self.state + np.array([0, 1, action], np.float32))
        return self.state, 1.0, self.state[1] >= self.length, False, {}

    def solve(self, state):
        if self.wait:
            time.sleep(self.wait)
        return state


class Gated(Counter):
    """Number 0 finishes no reset but its first until the file `open` exists. Number 1 dies if it finds `die`."""

    def reset(self, **options):
        while self.index == 0 and hasattr(self, "state") and not (self.folder / "open").exists():
            time.sleep(0.01)
        return super().reset(**options)

    def step(self, action):
        if self.index == 1 and (self.folder / "die").exists():
            (self.folder / "die").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


class Licensed(Counter):
    """Holds one of so many `seats` while it is open. Each refusal adds a line to the file `refused`."""

    def __init__(self, seats, **options):
        super().__init__(**options)
        for seat in range(seats):
            self.seat = (self.folder / f"seat{seat}").open("w")
            try:
                fcntl.flock(self.seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except OSError:
                self.seat.close()
        with (self.folder / "refused").open("a") as refused:
            refused.write("no seat\n")
        raise RuntimeError("no licence is free")

    def close(self):
        self.seat.close()


class StartsOnce(Counter):
    has_started = False

    def __init__(self, **options):
        if StartsOnce.has_started:
            raise RuntimeError("it has been started before")
        StartsOnce.has_started = True
        super().__init__(**options)


class Scratch(Counter):
    """Passes each step through one scratch file. That is right if they take turns, and wrong if they step at once."""

    def solve(self, state):
        own = self.folder / f"{os.getpid()}"
        own.write_bytes(state.tobytes())
        own.replace(self.folder / "scratch")
        time.sleep(self.wait)
        return np.frombuffer((self.folder / "scratch").read_bytes(), np.float32).copy()


class Clocked(Counter):
    """Runs in real time, and is paid the seconds since its reset."""

    def reset(self, **options):
        self.began = time.monotonic()
        return super().reset(**options)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, time.monotonic() - self.began, *rest


class RareScratch(Scratch):
    """Uses the scratch file at one step in four, as if the other steps had not overlapped."""

    def solve(self, state):
        return super().solve(state) if state[1] % 4 == 3 else Counter.solve(self, state)


class OneWorld(Counter):
    """Keeps its state in the class, or with a `folder` in a file, so that all of a process or a machine share it."""

    world = None

    @property
    def state(self):
        return np.fromfile(self.folder / "world", np.float32) if self.folder.name else OneWorld.world

    @state.setter
    def state(self, state):
        OneWorld.world = state
        if self.folder.name:
            state.tofile(self.folder / f"{os.getpid()}")
            (self.folder / f"{os.getpid()}").replace(self.folder / "world")


for each in (Counter, Gated, Licensed, StartsOnce, Scratch, Clocked, RareScratch, OneWorld):
    gymnasium.register(f"Slow{each.__name__}-v0", each)
