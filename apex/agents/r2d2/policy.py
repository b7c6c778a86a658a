"""Acting on a recurrent Q-network."""

import numpy as np
import torch
from torch import Tensor

from apex.agents.dqn.policy import QPolicy
from apex.agents.networks.encoders import Observations
from apex.agents.networks.weights import to_tensors
from apex.agents.r2d2.network import RecurrentQNetwork
from apex.experience.sequences import NO_ACTION, Memory
from apex.experience.steps import Decision, Outcome
from apex.replay.fields import Array


class RecurrentPolicy(QPolicy):
    """An environment's memory is wiped when its episode ends or breaks. New weights leave it as it is."""

    _network: RecurrentQNetwork
    _memory: Memory | None = None

    def act(self, observations: Array) -> Decision:
        count = len(observations)
        blank = np.zeros((count, self._network.state_size), np.float32)
        before = self._memory or Memory(
            blank, np.full((count, *self._network.spaces.action_shape), NO_ACTION), np.zeros(count)
        )
        with torch.inference_mode():
            values, states = (each.cpu().numpy() for each in self._inference(observations, *_arrays(before)))
        decision = self._choose(values)
        self._memory = Memory(states, decision.actions, before.last_rewards)
        return Decision(decision.actions, decision.extras | {"states": before.states, "next_states": states})

    def observe(self, outcome: Outcome) -> None:
        super().observe(outcome)
        assert self._memory
        goes_on = np.ones(len(outcome.rewards), bool)
        goes_on[[*outcome.endings, *outcome.failures]] = False
        self._memory = Memory(
            np.where(goes_on[:, None], self._memory.states, 0),
            np.where(goes_on, self._memory.last_actions.T, NO_ACTION).T,
            np.where(goes_on, self._agent.shape_rewards(outcome.rewards), 0),
        )

    def reset(self) -> None:
        self._memory = None

    def state_values_after(self, observations: Array, memory: Memory) -> Array:
        with torch.inference_mode():
            inputs = (to_tensors(array, self._device) for array in (observations, *_arrays(memory)))
            return self._highest(self._step(*inputs)[0])

    def _forward(self, inputs: Observations, *memory: Tensor) -> list[Tensor]:
        outputs = self._step(inputs, *memory)
        self._noise.after_forward()
        return outputs

    def _step(self, inputs: Observations, states: Tensor, actions: Tensor, rewards: Tensor) -> list[Tensor]:
        features, states = self._network.step(inputs, states, self._network.actions.one_hot(actions), rewards)
        return [self._legal_values(features, inputs), states]


def _arrays(memory: Memory) -> tuple[Array, Array, Array]:
    return memory.states, memory.last_actions, memory.last_rewards.astype(np.float32)
