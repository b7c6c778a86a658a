"""A Q-network with a core between its encoder and its head."""

from collections.abc import Callable

from torch import Tensor

from apex.agents.contract import Tree
from apex.agents.dqn.network import QNetwork
from apex.agents.networks.encoders import Observations
from apex.agents.networks.statistics import standard_rewards
from apex.agents.r2d2.core import Core, NoCore
from apex.agents.r2d2.traits import R2d2Settings
from apex.agents.settings import AgentSettings, NetworkSettings
from apex.core.spaces import EnvironmentSpec


class RecurrentQNetwork(QNetwork):
    def __init__(
        self, spaces: EnvironmentSpec, agent: AgentSettings, network: NetworkSettings, r2d2: R2d2Settings
    ) -> None:
        super().__init__(spaces, agent, network, r2d2.size)
        features = self.encoder.features
        self.core = Core(features, spaces.actions, r2d2) if r2d2.core else NoCore(features, r2d2)
        self.state_size = r2d2.state_size

    def step(
        self, observations: Observations, states: Tensor, last_actions: Tensor, last_rewards: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The features for `predict`, and the next states. Last actions are one-hot."""
        inputs = self.core.inputs(self.encoder(observations), last_actions, standard_rewards(self, last_rewards))
        return self.core.step(inputs, states)

    def core_inputs(self, batch: Tree, steps: slice) -> Tensor:
        """For some steps of a batch of sequences."""
        last_actions, last_rewards = batch["last_action"][:, steps], batch["last_reward"][:, steps]
        features = self.encoder(each_part(batch["obs"], lambda part: part[:, steps].flatten(0, 1)))
        features = features.unflatten(0, last_rewards.shape)
        return self.core.inputs(features, self.actions.one_hot(last_actions), standard_rewards(self, last_rewards))


def each_part(observations: Observations, change: Callable[[Tensor], Tensor]) -> Observations:
    if isinstance(observations, dict):
        return {name: each_part(inner, change) for name, inner in observations.items()}
    return change(observations)
