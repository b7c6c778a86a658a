"""A Q-network with a core between its encoder and its head."""

from collections.abc import Callable

import torch
from torch import Tensor

from apex.agents.contract import Tree
from apex.agents.dqn.network import QNetwork
from apex.agents.networks.encoders import Observations
from apex.agents.r2d2.core import Core, NoCore
from apex.agents.r2d2.traits import R2d2Settings
from apex.agents.settings import AgentSettings, NetworkSettings
from apex.experience.spaces import Spaces


class RecurrentQNetwork(QNetwork):
    actions: Tensor

    def __init__(self, spaces: Spaces, agent: AgentSettings, network: NetworkSettings, r2d2: R2d2Settings) -> None:
        super().__init__(spaces, agent, network, r2d2.size)
        features = self.encoder.features
        self.core = Core(features, spaces.actions, r2d2) if r2d2.core else NoCore(features, r2d2)
        self.state_size = r2d2.state_size
        self.register_buffer("actions", torch.arange(spaces.actions), persistent=False)

    def one_hot(self, actions: Tensor) -> Tensor:
        """All zeros for `NO_ACTION`."""
        return (actions.unsqueeze(-1) == self.actions).float()

    def step(
        self, observations: Observations, states: Tensor, last_actions: Tensor, last_rewards: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The features for `predict`, and the next states. Last actions are one-hot."""
        return self.core.step(self.core.inputs(self.encoder(observations), last_actions, last_rewards), states)

    def core_inputs(self, batch: Tree, steps: slice) -> Tensor:
        """For some steps of a batch of sequences."""
        last_actions, last_rewards = batch["last_action"][:, steps], batch["last_reward"][:, steps]
        features = self.encoder(each_part(batch["obs"], lambda part: part[:, steps].flatten(0, 1)))
        return self.core.inputs(features.unflatten(0, last_actions.shape), self.one_hot(last_actions), last_rewards)


def each_part(observations: Observations, change: Callable[[Tensor], Tensor]) -> Observations:
    if isinstance(observations, dict):
        return {name: each_part(inner, change) for name, inner in observations.items()}
    return change(observations)
