"""Q-learning on n-step transitions, with each of Rainbow's parts, and Munchausen, as a switch."""

import copy
from typing import Any

import torch
from torch import Tensor

from apex.agents.heads import Head, Target
from apex.agents.network import QNetwork
from apex.agents.optimizer import Optimizer
from apex.agents.protocols import WEIGHTS_PREFIX, Update, with_prefix
from apex.agents.settings import AgentSettings, OptimizerSettings
from apex.replay.fields import Array
from apex.run.tensors import Tensors


class QTrainer:
    def __init__(self, network: QNetwork, head: Head, agent: AgentSettings, optimizer: OptimizerSettings) -> None:
        self.online = network
        self.target = copy.deepcopy(network).eval().requires_grad_(False)
        self._head = head
        self._settings = agent
        self._optimizer = Optimizer(network.parameters(), optimizer)
        self._device = next(network.parameters()).device

    def update(self, data: dict[str, Any], weights: Array, step: int) -> Update:
        batch = {name: torch.from_numpy(column).to(self._device) for name, column in data.items()}
        if step == 0:
            self.online.encoder.calibrate(batch["obs"])
            self.target.encoder.calibrate(batch["obs"])
        self.online.redraw_noise()
        self.target.redraw_noise()
        with torch.no_grad():
            target = self._soft_target(batch) if self._settings.munchausen else self._greedy_target(batch)

        outputs, taus = self.online(batch["obs"], self._settings.quantiles)
        taken = _for_actions(outputs, batch["action"]).squeeze(1)
        losses = self._head.loss(taken, taus, target)
        loss = (losses * torch.from_numpy(weights).to(self._device)).mean()
        self._optimizer.descend(loss, step)
        if (step + 1) % self._settings.target_every == 0:
            self._refresh_target()

        with torch.no_grad():
            values = self._head.values(taken)
            errors = losses.detach() if self._settings.priority == "loss" else self._td_errors(values, target)
            metrics = {"loss": loss.item(), "value": values.mean().item()}
        return Update(errors.abs().cpu().numpy(), metrics | {"learning_rate": self._optimizer.learning_rate(step)})

    def weights(self) -> Tensors:
        return self.online.export()

    def state(self) -> Tensors:
        parts = {WEIGHTS_PREFIX: self.weights(), "target.": self.target.export(), "optimizer.": self._optimizer.state()}
        return {prefix + name: tensor for prefix, tensors in parts.items() for name, tensor in tensors.items()}

    def restore(self, state: Tensors) -> None:
        self.online.load(with_prefix(state, WEIGHTS_PREFIX))
        self.target.load(with_prefix(state, "target."))
        self._optimizer.restore(with_prefix(state, "optimizer."))

    def start_from(self, weights: Tensors) -> None:
        self.online.load(weights)
        self.target.load(weights)

    def _greedy_target(self, batch: dict[str, Tensor]) -> Target:
        outputs = self.target(batch["next_obs"], self._settings.quantiles).outputs
        judged = outputs
        if self._settings.double:
            judged = self.online(batch["next_obs"], self._settings.acting_quantiles).outputs
        outputs = _for_actions(outputs, self._head.values(judged).argmax(1))
        atoms = _back_up(batch["n_step_return"], batch["discount"], self._head.atoms(outputs))
        return Target(atoms, outputs, policy=atoms.new_ones(len(atoms), 1))

    def _soft_target(self, batch: dict[str, Tensor]) -> Target:
        """Munchausen's target (Vieillard et al., 2020). Of the n steps, only the first gets its bonus."""
        settings, tau = self._settings, self._settings.munchausen_tau

        def log_policy(outputs: Tensor) -> Tensor:
            return (self._head.values(outputs) / tau).log_softmax(1)

        now = log_policy(self.target(batch["obs"], settings.quantiles).outputs)
        bonus = (tau * now.gather(1, batch["action"].unsqueeze(1)).squeeze(1)).clamp(min=settings.munchausen_clip)
        outputs = self.target(batch["next_obs"], settings.quantiles).outputs
        following = log_policy(outputs)
        soft_atoms = self._head.atoms(outputs) - tau * following.unsqueeze(2)
        atoms = _back_up(batch["n_step_return"] + settings.munchausen_alpha * bonus, batch["discount"], soft_atoms)
        return Target(atoms, outputs, policy=following.exp())

    def _td_errors(self, values: Tensor, target: Target) -> Tensor:
        wanted = (target.policy * self._head.expect(target.atoms, target.outputs)).sum(1)
        return self._head.squash(wanted) - self._head.squash(values)

    @torch.no_grad()
    def _refresh_target(self) -> None:
        for ours, theirs in zip(self.target.parameters(), self.online.parameters(), strict=True):
            ours.lerp_(theirs, self._settings.target_rate)
        for ours_buffer, theirs_buffer in zip(self.target.buffers(), self.online.buffers(), strict=True):
            ours_buffer.copy_(theirs_buffer)


def _for_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """[B, A, N] to [B, 1, N]."""
    return outputs.gather(1, actions.view(-1, 1, 1).expand(-1, 1, outputs.shape[2]))


def _back_up(returns: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    return torch.addcmul(returns.view(-1, 1, 1), discounts.view(-1, 1, 1), atoms)
