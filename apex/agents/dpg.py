"""Ape-X DPG (Horgan et al., 2018): a deterministic policy, for Box actions.

The parts of TD3 (Fujimoto et al., 2018) and D4PG (Barth-Maron et al., 2018) are switches.
"""

import numpy as np
import torch
from torch import Tensor

from apex.agents.actor_critic import ActorCriticAgent, ActorCriticNetwork
from apex.agents.contract import Losses, Tree
from apex.agents.exploration import Exploration, of_envs
from apex.agents.networks.encoders import Observations
from apex.agents.policy import PolicyFn, PolicyTensors, RecurrentInputs
from apex.config.agents import DpgSettings
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec


class GaussianExploration(Exploration):
    """Adds Gaussian noise to normalized actions, with one of `sigmas` for each environment.

    All is drawn before the forward pass, so that the critic values the action that is taken in the same pass.
    """

    def __init__(self, spaces: EnvironmentSpec, epsilons: Array, seed: int, sigmas: Array) -> None:
        super().__init__(spaces, epsilons, seed)
        self._sigmas = sigmas.reshape(-1, 1)

    def inputs(self, count: int, env_ids: Array | None) -> Array:
        """[count, 1 + elements]: a 1 and the noise for the policy's action, or else a 0 and a random action."""
        shape = count, self._spaces.actions
        noise = of_envs(self._sigmas, env_ids) * self._rng.standard_normal(shape)
        is_random = self.is_random((count, 1), env_ids)
        draws = np.where(is_random, self._rng.uniform(-1, 1, shape), noise)
        return np.concatenate([~is_random, draws], axis=1, dtype=np.float32)

    def randomize(self, actions: Array, observations: Array, env_ids: Array | None) -> Array:
        return actions


class DpgAgent(ActorCriticAgent[ActorCriticNetwork]):
    """Its policy follows the gradient of the first critic."""

    settings: DpgSettings

    @property
    def _critic_count(self) -> int:
        return 2 if self.settings.twin_critics else 1

    def build_network(self) -> ActorCriticNetwork:
        assert self._spaces.bounds
        policy_sizes = [*self.settings.policy_layers, self._spaces.actions]
        critic_sizes = [*self.settings.critic_layers, self._common.outputs]
        encoder = self.build_encoder()
        return ActorCriticNetwork(encoder, self._spaces.bounds, policy_sizes, critic_sizes, self._critic_count)

    def make_policy_fn(self, network: ActorCriticNetwork, *, explores: bool) -> PolicyFn:
        if explores and self._acts_with_critic:
            return PolicyFn(self._decide_and_value, action_values=self._action_values)
        return PolicyFn(self._decide, has_values=False)

    def make_exploration(self, epsilons: Array, positions: Array | None, seed: int) -> Exploration:
        if positions is None:
            return Exploration(self._spaces, epsilons, seed)
        return GaussianExploration(self._spaces, epsilons, seed, self.settings.sigmas(positions))

    def loss(self, online: ActorCriticNetwork, target: ActorCriticNetwork, batch: Tree, step: Tensor) -> Losses:
        with torch.no_grad():
            next_features = target.encoder(batch["next_obs"])
            next_actions = self._smoothed(_best(target, next_features))
            td_target = self._td_target(target, batch, next_features, next_actions)
        features = online.encoder(batch["obs"])
        losses, priorities, values = self._critic_losses(online, features, batch, td_target)
        policy_loss = self._policy_loss(online, features.detach())
        return Losses(losses, priorities, metrics={"value": values.mean()}, others={"policy": policy_loss})

    def _policy_loss(self, online: ActorCriticNetwork, features: Tensor) -> Tensor:
        values = self._frozen_values(online.critics[0], online.critic_inputs(features, _best(online, features)))
        return -self._head.squash(values).mean()

    def _smoothed(self, actions: Tensor) -> Tensor:
        """Add TD3's clipped noise to a target's normalized actions."""
        if not self.settings.smoothing:
            return actions
        limit = self.settings.smoothing_clip
        noise = (self.settings.smoothing * torch.randn_like(actions)).clamp(-limit, limit)
        return (actions + noise).clamp(-1, 1)

    def _decide(
        self, network: ActorCriticNetwork, observations: Observations, _: RecurrentInputs | None, draws: Tensor | None
    ) -> PolicyTensors:
        best = _best(network, network.encoder(observations))
        return PolicyTensors(network.to_bounds(_explored(best, draws)))

    def _decide_and_value(
        self, network: ActorCriticNetwork, observations: Observations, _: RecurrentInputs | None, draws: Tensor | None
    ) -> PolicyTensors:
        features = network.encoder(observations)
        best = _best(network, features)
        if draws is None:
            return PolicyTensors(network.to_bounds(best), self._values(network, features, best))
        taken = _explored(best, draws)
        values = self._values(network, torch.cat([features, features]), torch.cat([taken, best]))
        action_values, state_values = values.chunk(2)
        return PolicyTensors(network.to_bounds(taken), state_values, action_values)


def _best(network: ActorCriticNetwork, features: Tensor) -> Tensor:
    """The policy's normalized actions."""
    return torch.tanh(network.policy(features))


def _explored(best: Tensor, draws: Tensor | None) -> Tensor:
    """Apply `GaussianExploration.inputs` to normalized actions."""
    if draws is None:
        return best
    weight_of_best, offsets = draws.tensor_split([1], dim=1)
    return torch.addcmul(offsets, weight_of_best, best).clamp(-1, 1)
