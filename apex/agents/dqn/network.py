"""The Q-network: an encoder, then a few outputs for each action."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from apex.agents.networks.actions import DiscreteActions
from apex.agents.networks.encoders import Encoder, Observations
from apex.agents.networks.noisy import NoisyLinear
from apex.agents.settings import AgentSettings, NetworkSettings
from apex.core.spaces import MASK, EnvironmentSpec


class Prediction(NamedTuple):
    outputs: Tensor
    """[batch, actions, N]: a value, logits or quantiles, as the head reads them."""
    taus: Tensor | None
    """[batch, N]: the levels of the quantiles, if they were drawn."""


class QNetwork(nn.Module):
    def __init__(self, spaces: EnvironmentSpec, agent: AgentSettings, network: NetworkSettings, width: int = 0) -> None:
        """`width` is that of the features that `predict` gets, if they are not the encoder's."""
        super().__init__()
        self._outputs = agent.outputs
        self._dueling = agent.dueling
        self.spaces = spaces
        self.actions = DiscreteActions(spaces)
        self.draws_quantiles = True
        """Otherwise an implicit quantile network takes evenly spaced ones, and its values repeat."""

        def linear(inputs: int, outputs: int) -> nn.Module:
            return NoisyLinear(inputs, outputs, agent.noise_sigma) if agent.noisy else nn.Linear(inputs, outputs)

        def stream(rows: int) -> nn.Module:
            outputs = rows * self._outputs
            if not network.hidden:
                return linear(features, outputs)
            return nn.Sequential(
                linear(features, network.hidden), nn.ReLU(inplace=True), linear(network.hidden, outputs)
            )

        self.encoder = Encoder(spaces, network)
        features = width or self.encoder.features
        self.embedding = nn.Linear(agent.cosines, features) if agent.head == "iqn" else None
        # A dueling network has a row for the state's value, then one per action. Without hidden layers, the
        # two streams are a single matrix.
        split = agent.dueling and network.hidden
        rows = [1, spaces.actions] if split else [spaces.actions + agent.dueling]
        self.streams = nn.ModuleList(stream(count) for count in rows)

    def predict(self, features: Tensor, samples: int) -> Prediction:
        """`samples` is how many quantiles an implicit quantile network draws. Other networks ignore it."""
        taus = None
        if self.embedding is not None:
            if self.draws_quantiles:
                taus = torch.rand(features.shape[0], samples, dtype=features.dtype, device=features.device)
            else:
                taus = ((torch.arange(samples, device=features.device) + 0.5) / samples).expand(features.shape[0], -1)
            frequencies = math.pi * torch.arange(self.embedding.in_features, dtype=taus.dtype, device=taus.device)
            features = features.unsqueeze(1) * self.embedding(torch.cos(taus.unsqueeze(2) * frequencies)).relu_()
        parts = [stream(features) for stream in self.streams]
        flat = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        outputs = flat.unflatten(1, (-1, self._outputs)) if taus is None else flat.transpose(1, 2)
        if self._dueling:
            value, advantages = outputs.split([1, outputs.shape[1] - 1], 1)
            outputs = advantages + (value - advantages.mean(1, keepdim=True))
        return Prediction(outputs, taus)

    def legal(self, values: Tensor, observations: Observations) -> Tensor:
        """The actions' values, with minus infinity for those that the mask forbids."""
        return torch.where(observations[MASK], values, -math.inf) if self.spaces.mask else values
