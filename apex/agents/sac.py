"""Soft Actor-Critic (Haarnoja et al., 2018): a stochastic policy against two critics."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from apex.agents.actor_critic import ActorCriticAgent
from apex.agents.contract import Choice, Losses, Tree
from apex.agents.networks.encoders import Observations
from apex.agents.policy import PolicyFn
from apex.agents.sac_networks import MixedSacNetwork, SacNetwork
from apex.config.agents import SacSettings


class SacAgent(ActorCriticAgent[SacNetwork]):
    """It explores by drawing from its policy, whose entropy a learnt temperature steers."""

    settings: SacSettings

    def build_network(self) -> SacNetwork:
        bounds = self._spaces.bounds
        assert bounds
        if counts := self._spaces.mixed_choices:
            return MixedSacNetwork(self.build_encoder(), bounds, counts, self.settings, self._common.outputs)
        return SacNetwork(self.build_encoder(), bounds, self.settings, self._common.outputs)

    def act(self, network: SacNetwork, observations: Observations, exploration: Tensor | None) -> Choice:
        features = network.encoder(observations)
        actions = network.best(features) if exploration is None else network.sample(features)[0]
        values = self._values(network, features, actions) if self._acts_with_critic else None
        return Choice(network.to_bounds(actions), values)

    def make_policy_fn(self, network: SacNetwork, *, explores: bool) -> PolicyFn:
        fn = super().make_policy_fn(network, explores=explores)
        return replace(fn, action_values=self._action_values) if self._acts_with_critic else fn

    def loss(self, online: SacNetwork, target: SacNetwork, batch: Tree, step: Tensor) -> Losses:
        temperature = online.log_temperature.detach().exp()
        with torch.no_grad():
            next_features = target.encoder(batch["next_obs"])
            next_actions, log_probs = online.sample(next_features)
            # Of the n steps, only the last gets its entropy, since the replay holds no log-probabilities.
            td_target = self._td_target(target, batch, next_features, next_actions, bonus=-temperature * log_probs)
        features = online.encoder(batch["obs"])
        losses, priorities, values = self._critic_losses(online, features, batch, td_target)
        # Half of each batch costs what a policy update at every second step would, and keeps the update one graph.
        policy_loss, entropy = online.policy_loss(features[::2].detach(), temperature, partial(self._lower, online))
        excess_entropy = entropy - online.target_entropy(self.settings.target_entropy)
        return Losses(
            losses,
            priorities,
            metrics={"value": values.mean(), "entropy": entropy, "temperature": temperature},
            others={"policy": policy_loss, "temperature": online.log_temperature * excess_entropy},
        )

    def _lower(self, online: SacNetwork, features: Tensor, normalized_actions: Tensor) -> Tensor:
        """The lower critic's values, whose gradients reach the actions and no critic."""
        inputs = online.critic_inputs(features, normalized_actions)
        return torch.minimum(*(self._frozen_values(critic, inputs) for critic in online.critics))
