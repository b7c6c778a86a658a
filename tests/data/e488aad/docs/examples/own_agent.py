"""An algorithm that apex does not ship: Bootstrapped DQN (Osband et al., 2016) with random priors (2018).

    apex train --import examples/own_agent.py --config examples/own_agent.toml --env CartPole-v1

An ensemble of Q-functions shares an encoder. Its members disagree where they have seen little, so following one of them
explores. In the paper an episode draws its member. Here each environment keeps one.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

import apex
from apex.agents import Agent, Choice, Losses


@dataclass(frozen=True)
class EnsembleSettings:
    members: int = 8
    """The number of Q-functions."""
    prior_scale: float = 1.0
    """How much a fixed random function, which is never trained, adds to each member."""


class Ensemble(nn.Module):
    def __init__(self, encoder: nn.Module, prior: nn.Module, actions: int, settings: EnsembleSettings) -> None:
        super().__init__()
        self.shape = settings.members, actions
        self.prior_scale = settings.prior_scale
        self.learnt = nn.Sequential(encoder, nn.Linear(encoder.features, settings.members * actions))
        self.prior = nn.Sequential(prior, nn.Linear(prior.features, settings.members * actions)).requires_grad_(False)

    def forward(self, observations: Tensor) -> Tensor:
        """Values of [batch, members, actions]."""
        return (self.learnt(observations) + self.prior_scale * self.prior(observations)).unflatten(1, self.shape)


class BootstrappedDqn(Agent):
    Settings = EnsembleSettings

    def build_network(self) -> Ensemble:
        return Ensemble(self.build_encoder(), self.build_encoder(), int(self.action_space.n), self.settings)

    def act(self, network: Ensemble, observations: Tensor, exploration: Tensor | None) -> Choice:
        values = network(observations)
        mean = self.legal(values.mean(1), observations)
        if exploration is None:
            return Choice(mean.argmax(1), mean.amax(1))
        members = (exploration * self.settings.members).long()
        followed = values[torch.arange(len(values)), members]
        return Choice(self.legal(followed, observations).argmax(1), mean.amax(1))

    def loss(self, online: Ensemble, target: Ensemble, batch: dict[str, Tensor], step: Tensor) -> Losses:
        """Double Q-learning, for each member by itself."""
        with torch.no_grad():
            choices = [self.legal(each, batch["next_obs"]).argmax(1) for each in online(batch["next_obs"]).unbind(1)]
            following = target(batch["next_obs"]).gather(2, torch.stack(choices, 1)[..., None])[..., 0]
            wanted = batch["n_step_return"][:, None] + batch["discount"][:, None] * following
        values = online(batch["obs"]).take_along_dim(batch["action"][:, None, None], 2)[..., 0]
        per_item = nn.functional.smooth_l1_loss(values, wanted, reduction="none").mean(1)
        metrics = {"value": values.mean(), "disagreement": values.std(1, correction=0).mean()}
        return Losses(per_item, priorities=(wanted - values).abs().mean(1), metrics=metrics)


apex.register_agent("ensemble", BootstrappedDqn)
