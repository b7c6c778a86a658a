"""An agent's `PolicyFn` as a module without exploration or state, which ONNX can hold."""

import math

import torch
from torch import Tensor, nn

from apex.agents.networks.heads import DiscreteActions, QuantileLevels
from apex.agents.networks.statistics import RewardStatistics
from apex.agents.policy import PolicyFn, RecurrentInputs
from apex.config.agents import AgentSettings
from apex.core.spaces import MASK, EnvironmentSpec
from apex.replay.blocks import nest

STATE = "recurrent_state"
REWARD = "last_reward"
NEXT_STATE = "next_recurrent_state"


class ExportedPolicy(nn.Module):
    """Takes a batch of each part of the observation, and of each of `memory`. Returns a batch of each of `outputs`.

    Actions are as agents number them, and values and rewards are in the environment's own units. The recurrent state
    is the network's, followed by the last action, one-hot.
    """

    def __init__(self, network: nn.Module, fn: PolicyFn, spaces: EnvironmentSpec, settings: AgentSettings) -> None:
        super().__init__()
        _make_exportable(network)
        self.network = network
        self._fn = fn
        self._spaces = spaces
        self._part_names = [part.name for part in spaces.leaves]
        self._rewards = RewardStatistics(network, settings) if settings.normalize_rewards else None
        self._actions = DiscreteActions(spaces).to(next(network.parameters()).device) if fn.has_q_values else None
        self.memory: dict[str, tuple[int, ...]] = {}
        """The shapes of `STATE` and `REWARD`, if it takes them. They are float32, and 0 at an episode's start."""
        self.outputs = ["action", "values"] if fn.has_q_values else ["action"]
        if fn.recurrence and fn.recurrence.state_size:
            self.memory[STATE] = (fn.recurrence.state_size + spaces.actions,)
            if fn.recurrence.sees_reward:
                self.memory[REWARD] = ()
            self.outputs.append(NEXT_STATE)
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        parts = dict(zip(self._part_names, inputs, strict=False))
        observations = parts[""] if "" in parts else nest(parts)
        tensors = self._fn.call(self.network, observations, self._recurrent_inputs(*inputs[len(parts) :]), None)
        if tensors.actions is not None:
            return (self._clipped(tensors.actions),)

        assert self._actions and tensors.q_values is not None
        values = tensors.q_values
        actions = self._actions.best(torch.where(parts[MASK], values, -math.inf) if self._spaces.mask else values)
        if self._rewards:
            values = values * self._rewards.unit
        if tensors.next_states is None:
            return actions, values
        return actions, values, torch.cat([tensors.next_states, self._actions.one_hot(actions)], 1)

    def _recurrent_inputs(self, state: Tensor | None = None, rewards: Tensor | None = None) -> RecurrentInputs | None:
        recurrence = self._fn.recurrence
        if state is None or recurrence is None:
            return None
        states, last_actions = state.split_with_sizes([recurrence.state_size, self._spaces.actions], 1)
        last_rewards = states.new_zeros(states.shape[0]) if rewards is None else recurrence.shape_rewards(rewards)
        return RecurrentInputs(states, last_actions, last_rewards)

    def _clipped(self, actions: Tensor) -> Tensor:
        bounds = self._spaces.bounds
        if bounds is None:
            return actions
        low = actions.new_tensor(bounds.low).view(bounds.shape)
        high = actions.new_tensor(bounds.high).view(bounds.shape)
        return actions.clamp(low, high)


def _make_exportable(network: nn.Module) -> None:
    """Replace the pooling that ONNX lacks, and have an implicit quantile network give the same values every time."""
    for module in list(network.modules()):
        if isinstance(module, QuantileLevels):
            module.is_random = False
        for name, child in module.named_children():
            if isinstance(child, nn.AdaptiveMaxPool2d) and isinstance(child.output_size, int):
                setattr(module, name, _PoolBySlices(child.output_size))


class _PoolBySlices(nn.Module):
    """Adaptive max-pooling, as one maximum for each row and column of the output."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def forward(self, images: Tensor) -> Tensor:
        for axis in (2, 3):
            share = images.shape[axis] / self._size
            edges = [(math.floor(i * share + 1e-9), math.ceil((i + 1) * share - 1e-9)) for i in range(self._size)]
            images = torch.stack([images.narrow(axis, start, stop - start).amax(axis) for start, stop in edges], axis)
        return images
