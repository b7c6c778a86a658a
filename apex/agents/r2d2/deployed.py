"""A trained recurrent Q-network as a plain function, whose caller keeps its state."""

import torch
from torch import Tensor

from apex.agents.deployed import NEXT_STATE, REWARD, STATE
from apex.agents.dqn.deployed import Greedy
from apex.agents.networks.encoders import Observations
from apex.agents.networks.heads import Head
from apex.agents.r2d2.network import RecurrentQNetwork
from apex.agents.r2d2.traits import R2d2Settings
from apex.agents.settings import AgentSettings
from apex.core.arrays import Tensors
from apex.core.spaces import EnvironmentSpec


class RecurrentGreedy(Greedy):
    """Its state is the core's, and then the last action, one-hot. It takes raw rewards."""

    network: RecurrentQNetwork

    def __init__(
        self,
        network: RecurrentQNetwork,
        weights: Tensors,
        spaces: EnvironmentSpec,
        head: Head,
        agent: AgentSettings,
        r2d2: R2d2Settings,
    ) -> None:
        super().__init__(network, weights, spaces, head, agent)
        self._sizes = [r2d2.state_size, spaces.actions]
        self._shape_rewards = agent.shape_rewards
        if r2d2.state_size:
            self.memory = {STATE: (sum(self._sizes),), **({REWARD: ()} if r2d2.sees_reward else {})}
            self.outputs = (*self.outputs, NEXT_STATE)

    def decide(self, observations: Observations, memory: dict[str, Tensor]) -> tuple[Tensor, ...]:
        if not memory:
            features = self.network.encoder(observations)
            return self._best(self.network.core.step(features, features[:, :0])[0], observations)
        states, last_actions = memory[STATE].split_with_sizes(self._sizes, 1)
        rewards = self._shape_rewards(memory[REWARD]) if REWARD in memory else states.new_zeros(states.shape[0])
        features, states = self.network.step(observations, states, last_actions, rewards)
        actions, values = self._best(features, observations)
        return actions, values, torch.cat([states, self.network.actions.one_hot(actions)], 1)
