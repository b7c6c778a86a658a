"""The DPG agent."""

from typing import Any

import numpy as np
from torch import Tensor

from apex.agents.agent import Agent
from apex.agents.contract import Choice, Losses, Tree
from apex.agents.dpg.network import DpgNetwork
from apex.agents.dpg.objective import DpgObjective
from apex.agents.dpg.policy import DpgPolicy
from apex.agents.dpg.traits import DpgSettings, DpgTraits
from apex.agents.exploration import epsilons
from apex.agents.networks.encoders import Observations
from apex.agents.registry import register_agent
from apex.core.arrays import Array


class DpgAgent(DpgTraits, Agent[DpgNetwork]):
    settings: DpgSettings

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._acting_critics = 1 if self._common.first_priority == "actor" else 0
        self._critics = 2 if self.settings.twin_critics else 1
        self.unpublished = tuple(f"critics.{index}." for index in range(self._acting_critics, self._critics))

    def build_network(self) -> DpgNetwork:
        return self._network(critics=self._critics)

    def loss(self, online: DpgNetwork, target: DpgNetwork, batch: Tree, step: Tensor) -> Losses:
        return DpgObjective(self._head, self._common, self.settings)(online, target, batch)

    def act(self, network: DpgNetwork, observations: Observations, exploration: Tensor | None) -> Choice:
        """Only a deployed policy comes here. Actors have one that also values the noisy action."""
        return Choice(network.to_bounds(network.choose(network.encoder(observations))))

    def make_exploring_policy(self, *, positions: Array, noise_every: int, seed: int) -> DpgPolicy:
        sigmas, chances = self.settings.sigmas(positions), epsilons(self._common, positions)
        return DpgPolicy(self._network(self._acting_critics), self._head, sigmas=sigmas, epsilons=chances, seed=seed)

    def make_greedy_policy(self, *, epsilon: float, seed: int) -> DpgPolicy:
        return DpgPolicy(
            self._network(critics=0), self._head, sigmas=np.zeros(1), epsilons=np.array(epsilon), seed=seed
        )

    def _network(self, critics: int) -> DpgNetwork:
        network = DpgNetwork(self._spaces, self._common, self._network_settings, self.settings, critics=critics)
        return self._completed(network)


register_agent("dpg", DpgAgent)
