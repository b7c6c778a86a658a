"""A trained Q-network as a plain function."""

from torch import Tensor

from apex.agents.deployed import Deployed
from apex.agents.dqn.network import QNetwork
from apex.agents.networks.encoders import Observations
from apex.agents.networks.heads import Head
from apex.agents.networks.statistics import RewardStatistics
from apex.agents.settings import AgentSettings
from apex.core.arrays import Tensors
from apex.core.spaces import EnvironmentSpec


class Greedy(Deployed[QNetwork]):
    outputs: tuple[str, ...] = ("action", "values")

    def __init__(
        self, network: QNetwork, weights: Tensors, spaces: EnvironmentSpec, head: Head, agent: AgentSettings
    ) -> None:
        super().__init__(network, weights, spaces)
        network.draws_quantiles = False
        self._head = head
        self._samples = agent.acting_quantiles
        self._rewards = RewardStatistics(network, agent) if agent.normalize_rewards else None

    def decide(self, observations: Observations, memory: dict[str, Tensor]) -> tuple[Tensor, ...]:
        return self._best(self.network.encoder(observations), observations)

    def _best(self, features: Tensor, observations: Observations) -> tuple[Tensor, Tensor]:
        values = self._head.values(self.network.predict(features, self._samples).outputs)
        actions = self.network.actions.best(self.network.legal(values, observations))
        return actions, values * self._rewards.unit if self._rewards else values
