"""SAC's networks: for continuous actions, and for actions that are part discrete and part continuous."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from apex.agents.actor_critic import ActorCriticNetwork
from apex.agents.networks.encoders import Encoder
from apex.agents.networks.heads import DiscreteActions
from apex.config.agents import SacSettings
from apex.core.spaces import Bounds, EnvironmentSpec

Critic = Callable[[Tensor, Tensor], Tensor]
"""From features and normalized actions to their values."""

_MIN_LOG_DEVIATION = -5.0
_MAX_LOG_DEVIATION = 1.0
_MAX_ACTION_GAIN = 6.0
_CHOICE_ENTROPY = 0.25
"""What a discrete element adds to the target entropy, as a share of the most that it can have."""


class SacNetwork(ActorCriticNetwork):
    """Its policy gives a mean and a spread for each element of an action. `outputs` are those of a critic."""

    def __init__(
        self, encoder: Encoder, bounds: Bounds, settings: SacSettings, outputs: int, policy_outputs: int = 0
    ) -> None:
        elements = len(bounds.low)
        policy_sizes = [*settings.policy_layers, policy_outputs or 2 * elements]
        super().__init__(encoder, bounds, policy_sizes, [*settings.critic_layers, outputs], critics=2)
        self._action_gain = min(max(2 * encoder.features / elements, 1) ** 0.5, _MAX_ACTION_GAIN)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(settings.temperature)))

    def critic_inputs(self, features: Tensor, normalized_actions: Tensor) -> Tensor:
        """Magnify the action. Among many features it would hardly move a critic, whose noise the policy would climb."""
        return super().critic_inputs(features, normalized_actions * self._action_gain)

    def target_entropy(self, per_element: float) -> Tensor:
        return per_element * self.varies.sum()

    def best(self, features: Tensor) -> Tensor:
        """The normalized actions at the policy's mean."""
        return torch.tanh(self.policy(features)[:, : len(self.reach)])

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Draw normalized actions, with their log-probabilities."""
        means, spreads = self.policy(features).chunk(2, 1)
        return self._draw(means, spreads, torch.randn_like(means))

    def policy_loss(self, features: Tensor, temperature: Tensor, critic: Critic) -> tuple[Tensor, Tensor]:
        """The policy's loss against the critic, and its entropy."""
        actions, log_probs = self.sample(features)
        values = critic(features, actions)
        return (temperature * log_probs - values).mean(), -log_probs.detach().mean()

    def _draw(self, means: Tensor, spreads: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The continuous elements, and their log-probability. An element whose bounds are equal has no entropy."""
        log_deviations = _MIN_LOG_DEVIATION + (_MAX_LOG_DEVIATION - _MIN_LOG_DEVIATION) * torch.sigmoid(spreads + 1)
        actions, log_densities = tanh_gaussian(means=means, log_deviations=log_deviations, noise=noise)
        return actions, (log_densities * self.varies[: means.shape[1]]).sum(1)


class MixedSacNetwork(SacNetwork):
    """Its policy first makes the discrete choices, and then draws the continuous elements that go with them.

    So each choice has a logit, and means and spreads of its own, which are averaged over the choices that were made.
    A normalized action has the continuous elements first, and then the choices, one-hot.
    """

    continuous: Tensor
    discrete: Tensor
    order: Tensor
    """Where each element of the environment's action is, once the continuous ones come first."""

    def __init__(self, encoder: Encoder, bounds: Bounds, counts: tuple[int, ...], settings: SacSettings, outputs: int):
        """`counts` has the number of values of each element, or 0 if it is continuous."""
        continuous, discrete = np.flatnonzero(np.equal(counts, 0)), np.flatnonzero(counts)
        columns = sum(counts)
        low = (*(bounds.low[at] for at in continuous), *[-1.0] * columns)
        high = (*(bounds.high[at] for at in continuous), *[1.0] * columns)
        policy_outputs = columns * (1 + 2 * len(continuous))
        super().__init__(encoder, Bounds((len(low),), bounds.dtype, low, high), settings, outputs, policy_outputs)
        choices = tuple(filter(None, counts))
        self.choices = DiscreteActions(EnvironmentSpec((), "", columns, choices=choices))
        self._columns = columns
        self._floats = len(continuous)
        self._choice_entropy = _CHOICE_ENTROPY * sum(map(math.log, choices))
        order = np.concatenate([continuous, discrete]).argsort()
        for name, indices in {"continuous": continuous, "discrete": discrete, "order": order}.items():
            self.register_buffer(name, torch.tensor(indices), persistent=False)

    def to_bounds(self, normalized_actions: Tensor) -> Tensor:
        floats, one_hot = super().to_bounds(normalized_actions).split_with_sizes([self._floats, self._columns], 1)
        return torch.cat([floats, self.choices.best(one_hot).float()], 1)[:, self.order]

    def normalize(self, actions: Tensor) -> Tensor:
        return super().normalize(self._joined(actions[:, self.continuous], actions[:, self.discrete].long()))

    def target_entropy(self, per_element: float) -> Tensor:
        return per_element * self.varies[: self._floats].sum() + self._choice_entropy

    def best(self, features: Tensor) -> Tensor:
        """The likeliest choices, with their means."""
        logits, gaussians = self._outputs(features)
        chosen = self.choices.best(logits)
        return self._joined(self.choices.taken(gaussians, chosen)[:, 0, : self._floats].tanh(), chosen)

    def sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.randn(len(features), self._floats, device=features.device)
        actions, float_log_probs, choice_log_probs = self._draw_mixed(features, noise)
        return actions, float_log_probs + choice_log_probs

    def policy_loss(self, features: Tensor, temperature: Tensor, critic: Critic) -> tuple[Tensor, Tensor]:
        """No gradient flows through a choice, so it learns by REINFORCE, against a second draw in the same state.

        Both draws have the same noise, so only their choices tell them apart. Half of the states make up for the cost.
        """
        noise = torch.randn(len(features[::2]), self._floats, device=features.device).repeat(2, 1)
        twice = features[::2].repeat(2, 1)
        actions, float_log_probs, choice_log_probs = self._draw_mixed(twice, noise)
        log_probs = float_log_probs + choice_log_probs.detach()
        costs = temperature * log_probs - critic(twice, actions)
        regrets = (costs - costs.roll(len(twice) // 2)).detach()
        reinforce = regrets * (choice_log_probs - choice_log_probs.detach())  # It is 0, and only has a gradient.
        return (costs + reinforce).mean(), -log_probs.detach().mean()

    def _draw_mixed(self, features: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Draw normalized actions. Also returns the log-probabilities of their floats, and of their choices."""
        logits, gaussians = self._outputs(features)
        gumbels = -(-torch.rand_like(logits).log()).log()
        chosen = self.choices.best(logits.detach() + gumbels)
        means, spreads = self.choices.taken(gaussians, chosen)[:, 0].chunk(2, 1)
        floats, float_log_probs = self._draw(means, spreads, noise)
        choice_log_probs = (self.choices.log_softmax(logits) * self.choices.one_hot(chosen)).sum(1)
        return self._joined(floats, chosen), float_log_probs, choice_log_probs

    def _outputs(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each choice's logit, [batch, columns], and its means and then its spreads, [batch, columns, 2 * floats]."""
        outputs = self.policy(features).unflatten(1, (self._columns, -1))
        return outputs[:, :, 0], outputs[:, :, 1:]

    def _joined(self, floats: Tensor, chosen: Tensor) -> Tensor:
        return torch.cat([floats, self.choices.one_hot(chosen)], 1)


def tanh_gaussian(*, means: Tensor, log_deviations: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Turn standard normal `noise` into draws, each with its log-density. The tanh is never undone."""
    drawn = means + log_deviations.exp() * noise
    log_slopes = 2 * (math.log(2) - drawn - nn.functional.softplus(-2 * drawn))
    return drawn.tanh(), -0.5 * (noise.square() + math.log(2 * math.pi)) - log_deviations - log_slopes
