"""An agent whose skill follows a script, and an environment that pays for skill, so every true score is known."""

from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box

import apex
from apex.agents import Agent, Choice, Losses

EXPLORING = -1.0
"""The action of every training episode, whose returns therefore say nothing of the policy."""


class Dial(gymnasium.Env):
    """Pays its action times `gain` at each of `length` steps, or for ever. An action under 0 is a success."""

    observation_space = Box(0, 1, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, length=5, gain=1.0):
        self._length, self._gain = length, gain

    def reset(self, *, seed=None, options=None):
        self._t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._t += 1
        info = {"is_success": bool(action[0] < 0)}
        return np.zeros(1, np.float32), self._gain * float(action[0]), self._t == self._length, False, info


class Ledge(Dial):
    """Each step costs 1. Three greedy actions under 0, or `length` steps, end it with the reward `ending`."""

    def __init__(self, ending, length=0):
        super().__init__(length)
        self._ending = ending
        self._slips = 0

    def step(self, action):
        self._t += 1
        self._slips = self._slips + 1 if EXPLORING < action[0] < 0 else 0
        ends = self._slips == 3 or self._t == self._length
        self._slips %= 3
        return np.zeros(1, np.float32), self._ending if ends else -1.0, ends, False, {}


class Scripted(Agent):
    """Its greedy action goes in a straight line from `first` to `last`, over 100 updates."""

    action_spaces = (Box,)
    compiles = False

    @dataclass(frozen=True)
    class Settings:
        first: float = 0.0
        last: float = 1.0

    def build_network(self):
        network = torch.nn.Linear(1, 1)
        network.register_buffer("skill", torch.zeros(()))
        return network

    def loss(self, online, target, batch, step):
        share = (step / 100).clamp(max=1)
        online.skill.copy_(self.settings.first + share * (self.settings.last - self.settings.first))
        errors = online(batch["action"])[:, 0].square()
        return Losses(errors, errors.detach())

    def act(self, network, observations, exploration):
        action = network.skill if exploration is None else torch.tensor(EXPLORING)
        return Choice(action.expand(len(observations), 1).clone())


apex.register_agent("scripted", Scripted)
gymnasium.register("Dial-v0", Dial)
gymnasium.register("Ledge-v0", Ledge)
