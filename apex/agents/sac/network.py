"""A tanh-Gaussian policy and two critics, on one encoder."""

import math

import torch
from torch import Tensor, nn

from apex.agents.networks.actions import BoxNetwork
from apex.agents.networks.bodies import perceptron
from apex.agents.networks.encoders import Encoder
from apex.agents.sac.traits import SacSettings
from apex.core.spaces import Bounds

_LOG_DEVIATIONS = -5.0, 1.0
_LARGEST_ACTION_GAIN = 6.0


class SacNetwork(BoxNetwork):
    def __init__(self, encoder: Encoder, bounds: Bounds, settings: SacSettings, outputs: int) -> None:
        super().__init__(bounds)
        elements = len(bounds.low)
        self._action_gain = min(max(2 * encoder.features / elements, 1) ** 0.5, _LARGEST_ACTION_GAIN)
        self.encoder = encoder
        self.policy = perceptron(encoder.features, *settings.policy_layers, 2 * elements, last_scale=0.01)
        self.critics = nn.ModuleList(
            perceptron(encoder.features + elements, *settings.critic_layers, outputs) for _ in range(2)
        )
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature)))

    def critic_inputs(self, features: Tensor, units: Tensor) -> Tensor:
        """Among many features, the action would hardly move a critic, and the policy would climb the critic's noise."""
        return super().critic_inputs(features, units * self._action_gain)

    def best(self, features: Tensor) -> Tensor:
        return torch.tanh(self.policy(features)[:, : len(self.reach)])

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Unit actions, and their log-probabilities. An element whose bounds are equal has no entropy."""
        means, spreads = self.policy(features).chunk(2, 1)
        lowest, highest = _LOG_DEVIATIONS
        log_deviations = lowest + (highest - lowest) * torch.sigmoid(spreads + 1)
        units, log_densities = tanh_gaussian(means=means, log_deviations=log_deviations, noise=torch.randn_like(means))
        return units, (log_densities * self.reach.sign()).sum(1)


def tanh_gaussian(*, means: Tensor, log_deviations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Draws made from standard normal `noise`, and each one's log-density. The tanh is never undone."""
    drawn = means + log_deviations.exp() * noise
    log_slopes = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
    return drawn.tanh(), -0.5 * (noise.square() + math.log(2 * math.pi)) - log_deviations - log_slopes
