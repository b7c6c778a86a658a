"""Q-learning on n-step transitions, with each of Rainbow's parts, and Munchausen, as a switch."""

import torch
from torch import Tensor

from apex.agents.heads import Head, Target
from apex.agents.q_network import QNetwork
from apex.agents.settings import AgentSettings
from apex.agents.trainer import Losses, Tree


class QObjective:
    def __init__(self, head: Head, settings: AgentSettings) -> None:
        self._head = head
        self._settings = settings

    def __call__(self, online: QNetwork, target: QNetwork, batch: Tree) -> Losses:
        with torch.no_grad():
            if self._settings.munchausen:
                wanted = self._soft_target(target, batch)
            else:
                wanted = self._greedy_target(online, target, batch)
        outputs, taus = online(batch["obs"], self._settings.quantiles)
        taken = _for_actions(outputs, batch["action"]).squeeze(1)
        losses = self._head.loss(taken, taus, wanted)
        with torch.no_grad():
            values = self._head.values(taken)
            errors = losses if self._settings.priority == "loss" else self._td_errors(values, wanted)
            return Losses(losses, errors.abs(), {"value": values.mean()})

    def _greedy_target(self, online: QNetwork, target: QNetwork, batch: Tree) -> Target:
        outputs = target(batch["next_obs"], self._settings.quantiles).outputs
        judged = outputs
        if self._settings.double:
            judged = online(batch["next_obs"], self._settings.acting_quantiles).outputs
        outputs = _for_actions(outputs, online.legal(self._head.values(judged), batch["next_obs"]).argmax(1))
        atoms = _back_up(batch["n_step_return"], batch["discount"], self._head.atoms(outputs))
        return Target(atoms, outputs, policy=atoms.new_ones(len(atoms), 1))

    def _soft_target(self, target: QNetwork, batch: Tree) -> Target:
        """Munchausen's target (Vieillard et al., 2020). Of the n steps, only the first gets its bonus."""
        settings, tau = self._settings, self._settings.munchausen_tau

        def log_policy(outputs: Tensor, role: str) -> Tensor:
            return (target.legal(self._head.values(outputs), batch[role]) / tau).log_softmax(1)

        now = log_policy(target(batch["obs"], settings.quantiles).outputs, "obs")
        bonus = (tau * now.gather(1, batch["action"].unsqueeze(1)).squeeze(1)).clamp(min=settings.munchausen_clip)
        outputs = target(batch["next_obs"], settings.quantiles).outputs
        following = log_policy(outputs, "next_obs")
        soft_atoms = self._head.atoms(outputs) - tau * following.nan_to_num(neginf=0).unsqueeze(2)
        atoms = _back_up(batch["n_step_return"] + settings.munchausen_alpha * bonus, batch["discount"], soft_atoms)
        return Target(atoms, outputs, policy=following.exp())

    def _td_errors(self, values: Tensor, target: Target) -> Tensor:
        wanted = (target.policy * self._head.expect(target.atoms, target.outputs)).sum(1)
        return self._head.squash(wanted) - self._head.squash(values)


def _for_actions(outputs: Tensor, actions: Tensor) -> Tensor:
    """[B, A, N] to [B, 1, N]."""
    return outputs.gather(1, actions.view(-1, 1, 1).expand(-1, 1, outputs.shape[2]))


def _back_up(returns: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    return torch.addcmul(returns.view(-1, 1, 1), discounts.view(-1, 1, 1), atoms)
