"""The SAC agent. The critics' loss trains them and the encoder, and the policy's loss trains the policy alone."""

from typing import Any

import torch
from torch import Tensor

from apex.agents.agent import Agent
from apex.agents.contract import Choice, Losses, Tree
from apex.agents.networks.actions import frozen_call
from apex.agents.networks.encoders import Observations
from apex.agents.networks.heads import Target, back_up
from apex.agents.registry import register_agent
from apex.agents.sac.network import SacNetwork
from apex.agents.sac.traits import SacSettings, SacTraits


class SacAgent(SacTraits, Agent[SacNetwork]):
    settings: SacSettings

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._acts_with_critic = self._common.first_priority == "actor"
        self.unpublished = ("critics.1." if self._acts_with_critic else "critics.",)
        self._value_of = self._action_values if self._acts_with_critic else None

    def build_network(self) -> SacNetwork:
        assert self._spaces.bounds
        return SacNetwork(self.build_encoder(), self._spaces.bounds, self.settings, self._common.outputs)

    def act(self, network: SacNetwork, observations: Observations, exploration: Tensor | None) -> Choice:
        features = network.encoder(observations)
        units = network.best(features) if exploration is None else network.sample(features)[0]
        if not self._acts_with_critic:
            return Choice(network.to_bounds(units))
        outputs = network.critics[0](network.critic_inputs(features, units))
        return Choice(network.to_bounds(units), self._head.values(outputs))

    def loss(self, online: SacNetwork, target: SacNetwork, batch: Tree, step: Tensor) -> Losses:
        temperature = online.log_temperature.detach().exp()
        with torch.no_grad():
            wanted = self._soft_target(online, target, batch, temperature)
        features = online.encoder(batch["obs"])
        inputs = online.critic_inputs(features, online.to_units(batch["action"]))
        outputs = [critic(inputs) for critic in online.critics]
        losses = torch.stack([self._head.loss(each, None, wanted) for each in outputs]).mean(0)
        # Half of each batch costs what a policy update at every second step would, and keeps the update one graph.
        policy_loss, entropy = self._policy_loss(online, features[::2].detach(), temperature)
        excess = entropy - self.settings.target_entropy * online.reach.sign().sum()
        with torch.no_grad():
            values = self._head.values(outputs[0])
            errors = losses if self._common.priority == "loss" else self._head.td_errors(values, wanted)
            metrics = {"value": values.mean(), "entropy": entropy, "temperature": temperature}
        return Losses(losses, errors, metrics, {"policy": policy_loss, "temperature": online.log_temperature * excess})

    def _action_values(self, network: SacNetwork, observations: Observations, actions: Tensor) -> Tensor:
        inputs = network.critic_inputs(network.encoder(observations), network.to_units(actions))
        return self._head.values(network.critics[0](inputs))

    def _soft_target(self, online: SacNetwork, target: SacNetwork, batch: Tree, temperature: Tensor) -> Target:
        """Of the n steps, only the last gets its entropy, since the replay holds no log-probabilities."""
        features = target.encoder(batch["next_obs"])
        units, log_probabilities = online.sample(features)
        inputs = target.critic_inputs(features, units)
        outputs = self._head.lower(*(critic(inputs) for critic in target.critics)).unsqueeze(1)
        atoms = self._head.atoms(outputs) - temperature * log_probabilities.view(-1, 1, 1)
        return Target(back_up(batch["n_step_return"], batch["discount"], atoms), outputs, atoms.new_ones(len(atoms), 1))

    def _policy_loss(self, online: SacNetwork, features: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
        """With the policy's entropy."""
        units, log_probabilities = online.sample(features)
        inputs = online.critic_inputs(features, units)
        values = torch.minimum(*(self._head.values(frozen_call(critic, inputs)) for critic in online.critics))
        return (temperature * log_probabilities - values).mean(), -log_probabilities.detach().mean()


register_agent("sac", SacAgent)
