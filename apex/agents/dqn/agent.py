"""The Q-learning agent."""

import numpy as np
from torch import Tensor

from apex.agents.agent import Agent
from apex.agents.contract import Losses, Tree
from apex.agents.dqn.deployed import Greedy
from apex.agents.dqn.network import QNetwork
from apex.agents.dqn.objective import QObjective
from apex.agents.dqn.policy import QPolicy
from apex.agents.dqn.traits import QTraits
from apex.agents.exploration import epsilons
from apex.agents.registry import register_agent
from apex.core.arrays import Array, Tensors


class QAgent(QTraits, Agent[QNetwork]):
    _policy_class = QPolicy

    def build_network(self) -> QNetwork:
        return QNetwork(self._spaces, self._common, self._network_settings)

    def loss(self, online: QNetwork, target: QNetwork, batch: Tree, step: Tensor) -> Losses:
        return QObjective(self._head, self._common)(online, target, batch)

    def make_exploring_policy(self, *, positions: Array, noise_every: int, seed: int) -> QPolicy:
        return self._policy(epsilons(self._common, positions), noise_every, seed)

    def make_greedy_policy(self, *, epsilon: float, seed: int) -> QPolicy:
        return self._policy(np.array(epsilon), None, seed)

    def make_deployed(self, weights: Tensors) -> Greedy:
        return Greedy(self.make_network(), weights, self._spaces, self._head, self._common)

    def _policy(self, chances: Array, noise_every: int | None, seed: int) -> QPolicy:
        network = self.make_network()
        return self._policy_class(
            network, self._head, self._common, epsilons=chances, noise_every=noise_every, seed=seed
        )


register_agent("dqn", QAgent)
