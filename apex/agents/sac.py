"""Soft Actor-Critic (Haarnoja et al., 2018): a tanh-Gaussian policy against two critics, for Box actions."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from apex.agents.actor_critic import ActorCriticAgent, ActorCriticNetwork
from apex.agents.contract import Choice, Losses, Tree
from apex.agents.networks.encoders import Encoder, Observations
from apex.agents.policy import PolicyFn
from apex.config.agents import SacSettings
from apex.core.spaces import Bounds

_MIN_LOG_DEVIATION = -5.0
_MAX_LOG_DEVIATION = 1.0
_MAX_ACTION_GAIN = 6.0


class SacNetwork(ActorCriticNetwork):
    """Its policy gives a mean and a spread for each element of an action. `outputs` are those of a critic."""

    def __init__(self, encoder: Encoder, bounds: Bounds, settings: SacSettings, outputs: int) -> None:
        elements = len(bounds.low)
        super().__init__(
            encoder, bounds, [*settings.policy_layers, 2 * elements], [*settings.critic_layers, outputs], critics=2
        )
        self._action_gain = min(max(2 * encoder.features / elements, 1) ** 0.5, _MAX_ACTION_GAIN)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature)))

    def critic_inputs(self, features: Tensor, normalized_actions: Tensor) -> Tensor:
        """Magnify the action. Among many features it would hardly move a critic, whose noise the policy would climb."""
        return super().critic_inputs(features, normalized_actions * self._action_gain)

    def best(self, features: Tensor) -> Tensor:
        """The normalized actions at the policy's mean."""
        return torch.tanh(self.policy(features)[:, : len(self.reach)])

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Draw normalized actions, with their log-probabilities. An element whose bounds are equal has no entropy."""
        means, spreads = self.policy(features).chunk(2, 1)
        log_deviations = _MIN_LOG_DEVIATION + (_MAX_LOG_DEVIATION - _MIN_LOG_DEVIATION) * torch.sigmoid(spreads + 1)
        noise = torch.randn_like(means)
        actions, log_densities = tanh_gaussian(means=means, log_deviations=log_deviations, noise=noise)
        return actions, (log_densities * self.varies).sum(1)


def tanh_gaussian(*, means: Tensor, log_deviations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn standard normal `noise` into draws, each with its log-density. The tanh is never undone."""
    drawn = means + log_deviations.exp() * noise
    log_slopes = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
    return drawn.tanh(), -0.5 * (noise.square() + math.log(2 * math.pi)) - log_deviations - log_slopes


class SacAgent(ActorCriticAgent[SacNetwork]):
    """It explores by drawing from its policy, whose entropy a learnt temperature steers."""

    settings: SacSettings

    def build_network(self) -> SacNetwork:
        assert self._spaces.bounds
        return SacNetwork(self.build_encoder(), self._spaces.bounds, self.settings, self._common.outputs)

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
        policy_loss, entropy = self._policy_loss(online, features[::2].detach(), temperature)
        excess_entropy = entropy - self.settings.target_entropy * online.varies.sum()
        return Losses(
            losses,
            priorities,
            metrics={"value": values.mean(), "entropy": entropy, "temperature": temperature},
            others={"policy": policy_loss, "temperature": online.log_temperature * excess_entropy},
        )

    def _policy_loss(self, online: SacNetwork, features: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's loss against the lower critic, and its entropy."""
        actions, log_probs = online.sample(features)
        inputs = online.critic_inputs(features, actions)
        values = torch.minimum(*(self._frozen_values(critic, inputs) for critic in online.critics))
        return (temperature * log_probs - values).mean(), -log_probs.detach().mean()
