"""Acting on a recurrent Q-network."""

import numpy as np
import torch
from torch import Tensor

from apex.agents.dqn.policy import QPolicy
from apex.agents.networks.encoders import Observations
from apex.agents.networks.weights import to_tensors
from apex.agents.r2d2.network import RecurrentQNetwork
from apex.core.arrays import Array
from apex.core.steps import NO_ACTION, Memory, PolicyOutput, TimeStep


class RecurrentPolicy(QPolicy):
    """An environment's memory is wiped when its episode ends or breaks. New weights leave it as it is."""

    _network: RecurrentQNetwork
    _memory: Memory | None = None

    def act(self, observations: Array, slots: Array | None = None) -> PolicyOutput:
        at = np.arange(len(observations)) if slots is None else slots
        memory = self._memory_for(int(at.max()) + 1)
        before = Memory(*(array[at] for array in memory))
        with torch.inference_mode():
            values, states = (each.cpu().numpy() for each in self._inference(observations, *_arrays(before)))
        decision = self._choose(values, slots)
        memory.states[at], memory.last_actions[at] = states, decision.actions
        return decision._replace(states=before.states, next_states=states)

    def observe(self, outcome: TimeStep) -> None:
        super().observe(outcome)
        slots, cut = np.array(outcome.row_slots, int), np.array(outcome.cut_slots, int)
        memory = self._memory_for(int(max(slots.max(initial=0), cut.max(initial=0))) + 1)
        memory.last_rewards[slots] = self._agent.shape_rewards(outcome.rewards)
        for row, action in outcome.interventions.items():
            memory.last_actions[slots[row]] = action
        wiped = np.concatenate([slots[[*outcome.endings, *outcome.failures, *outcome.idle]], cut])
        memory.states[wiped], memory.last_actions[wiped], memory.last_rewards[wiped] = 0, NO_ACTION, 0

    def reset(self) -> None:
        self._memory = None

    def state_values_after(self, observations: Array, memory: Memory) -> Array:
        with torch.inference_mode():
            inputs = (to_tensors(array, self._device) for array in (observations, *_arrays(memory)))
            return self._highest(self._step(*inputs)[0])

    def _memory_for(self, slots: int) -> Memory:
        """It grows with the slots in use."""
        if (more := slots - (len(self._memory.states) if self._memory else 0)) > 0 or self._memory is None:
            states = np.zeros((more, self._network.state_size), np.float32)
            blank = Memory(states, np.full((more, *self._network.spaces.action_shape), NO_ACTION), np.zeros(more))
            self._memory = (
                Memory(*map(np.concatenate, zip(self._memory, blank, strict=True))) if self._memory else blank
            )
        return self._memory

    def _forward(self, inputs: Observations, *memory: Tensor) -> list[Tensor]:
        outputs = self._step(inputs, *memory)
        self._noise.after_forward()
        return outputs

    def _step(self, inputs: Observations, states: Tensor, actions: Tensor, rewards: Tensor) -> list[Tensor]:
        features, states = self._network.step(inputs, states, self._network.actions.one_hot(actions), rewards)
        return [self._legal_values(features, inputs), states]


def _arrays(memory: Memory) -> tuple[Array, Array, Array]:
    return memory.states, memory.last_actions, memory.last_rewards.astype(np.float32)
