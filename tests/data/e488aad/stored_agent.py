"""The agent of the run `own-agent`: an actor-critic with settings of its own, and a further optimizer."""

from dataclasses import dataclass

import torch
from gymnasium.spaces import Box
from torch import nn

import apex
from apex.agents import Agent, Choice, Losses, OptimizerSpec


@dataclass
class NoiseSettings:
    sigma: float = 0.5
    """The deviation of the noise on actions."""


class Networks(nn.Module):
    def __init__(self, encoder, actions):
        super().__init__()
        self.encoder = encoder
        self.policy = nn.Sequential(nn.Linear(encoder.features, actions), nn.Tanh())
        self.critic = nn.Sequential(nn.Linear(encoder.features + actions, 8), nn.ReLU(), nn.Linear(8, 1))

    def action(self, observations):
        return 2 * self.policy(self.encoder(observations))

    def value(self, observations, actions):
        return self.critic(torch.cat([self.encoder(observations), actions], 1))[:, 0]


class ActorCritic(Agent):
    Settings = NoiseSettings
    action_spaces = (Box,)
    unpublished = ("critic.",)

    def build_network(self):
        return Networks(self.build_encoder(), self.action_space.shape[0])

    def optimizers(self, network):
        return {"policy": OptimizerSpec(network.policy.parameters(), learning_rate=0.02, every=2)}

    def act(self, network, observations, exploration):
        actions = network.action(observations)
        if exploration is not None:
            actions = actions + self.settings.sigma * torch.randn_like(actions)
        return Choice(actions)

    def loss(self, online, target, batch, step):
        with torch.no_grad():
            next_values = target.value(batch["next_obs"], target.action(batch["next_obs"]))
        errors = batch["n_step_return"] + batch["discount"] * next_values - online.value(batch["obs"], batch["action"])
        policy_loss = -online.value(batch["obs"], online.action(batch["obs"])).mean()
        return Losses(errors**2, errors, metrics={"error": errors.abs().mean()}, others={"policy": policy_loss})


apex.register_agent("stored", ActorCritic)
