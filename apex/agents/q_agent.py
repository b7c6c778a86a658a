"""Builds the three parts of a Q-learning agent from its settings."""

from dataclasses import dataclass

import numpy as np
import torch

from apex.agents.deployed import Greedy
from apex.agents.exploration import epsilons
from apex.agents.heads import make_head
from apex.agents.policy import QPolicy
from apex.agents.q_network import QNetwork
from apex.agents.q_objective import QObjective
from apex.agents.settings import AgentSettings, NetworkSettings, OptimizerSettings
from apex.agents.trainer import GradientTrainer
from apex.experience.nstep import NStepAdder
from apex.experience.spaces import Spaces
from apex.replay.fields import Array
from apex.run.tensors import Tensors


@dataclass(frozen=True)
class QAgent:
    spaces: Spaces
    settings: AgentSettings
    network: NetworkSettings
    device: torch.device

    def trainer(
        self, optimizer: OptimizerSettings, precision: torch.dtype = torch.float32
    ) -> GradientTrainer[QNetwork]:
        network = self.build_network()
        network.encoder.precision = precision
        objective = QObjective(make_head(self.settings, self.device), self.settings)
        return GradientTrainer(network, objective, self.settings, optimizer)

    def exploring_policy(self, *, rungs: Array, noise_every: int, seed: int) -> QPolicy:
        return self._policy(epsilons(self.settings, rungs), noise_every, seed)

    def greedy_policy(self, *, epsilon: float, seed: int) -> QPolicy:
        return self._policy(np.array(epsilon), None, seed)

    def deployed(self, weights: Tensors) -> Greedy:
        network = self.build_network()
        network.load(weights)
        return Greedy(
            network, make_head(self.settings, self.device), self.spaces, samples=self.settings.acting_quantiles
        )

    def adder(self, policy: QPolicy, *, block_items: int) -> NStepAdder:
        settings, head = self.settings, make_head(self.settings, self.device)
        return NStepAdder(
            self.spaces,
            n=settings.n_step,
            gamma=settings.gamma,
            block_items=block_items,
            evaluate=policy.state_values,
            shape_rewards=settings.shape_rewards,
            squash=(lambda x: head.squash(torch.from_numpy(x)).numpy()) if settings.rescale_values else np.asarray,
        )

    def build_network(self) -> QNetwork:
        return QNetwork(self.spaces, self.settings, self.network).to(self.device)

    def _policy(self, chances: Array, noise_every: int | None, seed: int) -> QPolicy:
        head, samples = make_head(self.settings, self.device), self.settings.acting_quantiles
        return QPolicy(
            self.build_network(), head, samples=samples, epsilons=chances, noise_every=noise_every, seed=seed
        )
