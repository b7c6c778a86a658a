"""The losses of DPG, with the parts of TD3 (Fujimoto et al., 2018) and D4PG (Barth-Maron et al., 2018) as switches."""

from functools import reduce

import torch
from torch import Tensor

from apex.agents.contract import Losses, Tree
from apex.agents.dpg.network import DpgNetwork
from apex.agents.dpg.traits import DpgSettings
from apex.agents.networks.actions import frozen_call
from apex.agents.networks.heads import Head, Target, back_up
from apex.agents.settings import AgentSettings


class DpgObjective:
    """The critics' loss trains them and the encoder. The policy's loss trains the policy alone."""

    def __init__(self, head: Head, agent: AgentSettings, dpg: DpgSettings) -> None:
        self._head = head
        self._agent = agent
        self._dpg = dpg

    def __call__(self, online: DpgNetwork, target: DpgNetwork, batch: Tree) -> Losses:
        with torch.no_grad():
            wanted = self._target(target, batch)
        features = online.encoder(batch["obs"])
        inputs = online.critic_inputs(features, online.to_units(batch["action"]))
        outputs = [critic(inputs) for critic in online.critics]
        losses = torch.stack([self._head.loss(each, None, wanted) for each in outputs]).mean(0)
        policy_loss = self._policy_loss(online, features.detach())
        with torch.no_grad():
            values = self._head.values(outputs[0])
            errors = losses if self._agent.priority == "loss" else self._head.td_errors(values, wanted)
            return Losses(losses, errors, {"value": values.mean()}, {"policy": policy_loss})

    def _policy_loss(self, online: DpgNetwork, features: Tensor) -> Tensor:
        outputs = frozen_call(online.critics[0], online.critic_inputs(features, online.choose(features)))
        return -self._head.squash(self._head.values(outputs)).mean()

    def _target(self, target: DpgNetwork, batch: Tree) -> Target:
        features = target.encoder(batch["next_obs"])
        units = target.choose(features)
        if sigma := self._dpg.smoothing:
            limit = self._dpg.smoothing_clip
            units = (units + (sigma * torch.randn_like(units)).clamp(-limit, limit)).clamp(-1, 1)
        inputs = target.critic_inputs(features, units)
        outputs = reduce(self._head.lower, [critic(inputs) for critic in target.critics]).unsqueeze(1)
        atoms = back_up(batch["n_step_return"], batch["discount"], self._head.atoms(outputs))
        return Target(atoms, outputs, policy=atoms.new_ones(len(atoms), 1))
