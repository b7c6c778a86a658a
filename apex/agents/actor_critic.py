"""What DPG and SAC share: a policy and critics on one encoder, and the critics' target and loss.

Inside a network, an action is flat and lies in [-1, 1]: it is normalized. The critics' loss trains them and the
encoder, and the policy's loss trains the policy alone.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from apex.agents.agent import Agent
from apex.agents.contract import Tree
from apex.agents.networks.encoders import Encoder, Observations, perceptron
from apex.agents.networks.heads import Target, back_up
from apex.core.spaces import Bounds

_LAST_LAYER_SCALE = 0.01
"""A new policy acts in the middle of the range, where tanh has a slope."""
_TWIN_LIKENESS = 0.99
"""A twin that is an exact copy would get the same gradients, and stay one."""


class ActorCriticNetwork(nn.Module):
    """`policy_sizes` and `critic_sizes` are the widths of the hidden layers, and then of the outputs."""

    low: Tensor
    high: Tensor
    middle: Tensor
    reach: Tensor
    varies: Tensor
    """For each element of an action, 1 if its bounds differ, and otherwise 0."""

    def __init__(
        self, encoder: Encoder, bounds: Bounds, policy_sizes: Sequence[int], critic_sizes: Sequence[int], critics: int
    ) -> None:
        super().__init__()
        self._shape = bounds.shape
        low, high = np.array(bounds.low), np.array(bounds.high)
        buffers = {
            "low": low,
            "high": high,
            "middle": (low + high) / 2,
            "reach": (high - low) / 2,
            "varies": high > low,
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)
        self.encoder = encoder
        self.policy = perceptron(encoder.features, *policy_sizes, last_scale=_LAST_LAYER_SCALE)
        self.critics = nn.ModuleList(perceptron(encoder.features + len(low), *critic_sizes) for _ in range(critics))

    def to_bounds(self, normalized_actions: Tensor) -> Tensor:
        """The actions in the environment's own shape and units."""
        return (self.middle + self.reach * normalized_actions).clamp(self.low, self.high).reshape(-1, *self._shape)

    def normalize(self, actions: Tensor) -> Tensor:
        """The inverse of `to_bounds`."""
        return (actions.reshape(len(actions), -1) - self.middle) / torch.where(self.reach > 0, self.reach, 1)

    def critic_inputs(self, features: Tensor, normalized_actions: Tensor) -> Tensor:
        """Join features and actions. An element whose bounds are equal is 0, whatever the policy says."""
        return torch.cat([features, normalized_actions * self.varies], 1)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load weights that may have more critics or fewer, as published weights do.

        A missing twin starts near the first critic. At random, it would spoil the minimum over their targets.
        """
        own = tuple(f"critics.{index}." for index in range(len(self.critics)))
        missing = tuple(critic for critic in own if not any(name.startswith(critic) for name in state_dict))
        tensors = {name: tensor for name, tensor in self.named_parameters() if name.startswith(missing)}
        for name, tensor in state_dict.items():
            if name.startswith(own) or not name.startswith("critics."):
                tensors[name] = tensor
        misfits = super().load_state_dict(tensors, strict, assign)
        if missing == ("critics.1.",):
            for twin, first in zip(self.critics[1].parameters(), self.critics[0].parameters(), strict=True):
                twin.data.lerp_(first.data, _TWIN_LIKENESS)
        return misfits


N = TypeVar("N", bound=ActorCriticNetwork)


class ActorCriticAgent(Agent[N]):
    """The base of the agents for Box actions. Actors get the first critic only if they set initial priorities."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._acts_with_critic = self._common.first_priority == "actor"
        first_unpublished = 1 if self._acts_with_critic else 0
        self.unpublished = tuple(f"critics.{index}." for index in range(first_unpublished, self._critic_count))

    @property
    def _critic_count(self) -> int:
        return 2

    def _input_weights(self, network: N) -> list[Tensor]:
        """An encoder without layers hands the observation on, and so the policy and the critics read it."""
        if list(network.encoder.parameters()):
            return super()._input_weights(network)
        readers = network.policy, *network.critics
        return [next(each.parameters())[:, : network.encoder.features] for each in readers]

    def _action_values(self, network: N, observations: Observations, actions: Tensor) -> Tensor:
        """The first critic's values of actions in the environment's units."""
        return self._values(network, network.encoder(observations), network.normalize(actions))

    def _values(self, network: N, features: Tensor, normalized_actions: Tensor) -> Tensor:
        return self._head.values(network.critics[0](network.critic_inputs(features, normalized_actions)))

    def _frozen_values(self, critic: nn.Module, inputs: Tensor) -> Tensor:
        """A critic's values, whose gradients reach its inputs and not its parameters."""
        parameters = {name: parameter.detach() for name, parameter in critic.named_parameters()}
        return self._head.values(torch.func.functional_call(critic, parameters, inputs))

    def _td_target(
        self, target: N, batch: Tree, next_features: Tensor, next_actions: Tensor, bonus: Tensor | None = None
    ) -> Target:
        """Bootstrap from the target critic that expects least of the normalized `next_actions`, plus a `bonus`."""
        inputs = target.critic_inputs(next_features, next_actions)
        outputs = reduce(self._head.lower, [critic(inputs) for critic in target.critics]).unsqueeze(1)
        atoms = self._head.atoms(outputs)
        if bonus is not None:
            atoms = atoms + bonus.view(-1, 1, 1)
        atoms = back_up(batch["n_step_return"], batch["discount"], atoms)
        return Target(atoms, outputs, policy=atoms.new_ones(len(atoms), 1))

    def _critic_losses(
        self, online: N, features: Tensor, batch: Tree, td_target: Target
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For each transition, the critics' mean loss, its priority, and the first critic's value."""
        inputs = online.critic_inputs(features, online.normalize(batch["action"]))
        outputs = [critic(inputs) for critic in online.critics]
        losses = torch.stack([self._head.loss(each, None, td_target) for each in outputs]).mean(0)
        with torch.no_grad():
            values = self._head.values(outputs[0])
            priorities = losses if self._common.priority == "loss" else self._head.td_errors(values, td_target)
        return losses, priorities, values
