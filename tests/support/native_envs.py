"""Natively vectorised simulators whose right answers are known. Processes load this file with --import."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


class Clocks(VectorEnv):
    """Environment i shows (i, episode, t) and pays t + 1. Its episodes have 2 + i steps, and the odd ones terminate.

    It computes in the arrays of `library`, and takes actions in no other. With NumPy, it reuses its buffer.
    """

    single_observation_space = Box(0, np.inf, (3,), np.float32)
    single_action_space = Discrete(2)

    def __init__(self, num_envs=3, mode="NextStep", library="numpy", final_key="final_obs", fails_at=None):
        self.num_envs = num_envs
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.mode, self.library, self.final_key, self.fails_at = mode, library, final_key, fails_at
        self.state = np.zeros((num_envs, 3), np.float32)
        self.state[:, 0] = np.arange(num_envs)
        self.is_over = np.zeros(num_envs, bool)

    def reset(self, *, seed=None, options=None):
        self._begin(options["reset_mask"] if options else np.ones(self.num_envs, bool))
        return self._array(self.state), {}

    def step(self, actions):
        assert type(actions) is type(self._array(self.state)) and actions.shape == (self.num_envs,)
        assert not (self.mode == "Disabled" and self.is_over.any())
        index, episode, t = self.state.T
        t += 1
        if t[-1] == self.fails_at:
            raise RuntimeError("the simulator crashed")
        rewards = np.where(self.is_over, np.nan, t)  # What a step pays that only resets means nothing.
        if self.mode == "NextStep":
            self._begin(self.is_over.copy())
        self.is_over = t == 2 + index
        terminated = self.is_over & (episode % 2 == 1)
        results = [self._array(each) for each in (rewards, terminated, self.is_over & ~terminated)]
        info = {}
        if self.mode == "SameStep":
            info = {self.final_key: self._array(self.state.copy())} if self.final_key else {}
            self._begin(self.is_over.copy())
        return self._array(self.state), *results, info

    def _begin(self, mask):
        self.state[mask, 1] += 1
        self.state[mask, 2] = 0
        self.is_over[mask] = False

    def _array(self, values):
        if self.library == "torch":
            import torch

            return torch.from_numpy(values)
        if self.library == "jax":
            import jax.numpy

            return jax.numpy.array(values)
        return values


gymnasium.register("Clocks-v0", Clocks)
gymnasium.register("SizedClocks-v0", vector_entry_point=Clocks)
