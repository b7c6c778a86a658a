"""Q-learning on n-step transitions, with each of Rainbow's parts, and Munchausen, as a switch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from apex.agents.contract import Losses, Tree
from apex.agents.dqn.network import Prediction, QNetwork
from apex.agents.networks.heads import Head, Target, back_up
from apex.agents.settings import IMITATED, AgentSettings


class Features(NamedTuple):
    """A network, and a way to its features for a batch's "obs" or "next_obs"."""

    network: QNetwork
    of: Callable[[str], Tensor]

    def predict(self, role: str, samples: int) -> Prediction:
        return self.network.predict(self.of(role), samples)


class QObjective:
    def __init__(self, head: Head, settings: AgentSettings) -> None:
        self._head = head
        self._settings = settings

    def __call__(self, online: QNetwork, target: QNetwork, batch: Tree) -> Losses:
        losses, errors, values = self.compare(
            Features(online, lambda role: online.encoder(batch[role])),
            Features(target, lambda role: target.encoder(batch[role])),
            batch,
        )
        return Losses(losses, errors, {"value": values.mean()})

    def compare(self, online: Features, target: Features, batch: Tree) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, the error and the predicted value of each transition. Of observations it reads only the masks."""
        with torch.no_grad():
            if self._settings.munchausen:
                wanted = self._soft_target(target, batch)
            else:
                wanted = self._greedy_target(online, target, batch)
        outputs, taus = online.predict("obs", self._settings.quantiles)
        taken = online.network.actions.taken(outputs, batch["action"]).squeeze(1)
        losses = self._head.loss(taken, taus, wanted)
        with torch.no_grad():
            values = self._head.values(taken)
            errors = losses if self._settings.priority == "loss" else self._head.td_errors(values, wanted)
        if IMITATED in batch:
            losses = losses + batch[IMITATED] * self._margin_loss(online.network, self._head.values(outputs), batch)
        return losses, errors.abs(), values

    def _margin_loss(self, network: QNetwork, values: Tensor, batch: Tree) -> Tensor:
        """DQfD's large-margin loss (Hester et al., 2018). It is 0 once the stored action leads by the margin."""
        actions = network.actions
        raised = values + self._settings.imitation_margin * (1 - actions.one_hot(batch["action"]))
        rivals = actions.best(network.legal(raised, batch["obs"]))
        best, stored = (actions.taken(raised.unsqueeze(2), each).flatten() for each in (rivals, batch["action"]))
        return best - stored

    def _greedy_target(self, online: Features, target: Features, batch: Tree) -> Target:
        outputs = target.predict("next_obs", self._settings.quantiles).outputs
        judged = outputs
        if self._settings.double:
            judged = online.predict("next_obs", self._settings.acting_quantiles).outputs
        actions = online.network.actions
        outputs = actions.taken(
            outputs, actions.best(online.network.legal(self._head.values(judged), batch["next_obs"]))
        )
        atoms = back_up(batch["n_step_return"], batch["discount"], self._head.atoms(outputs))
        return Target(atoms, outputs, policy=atoms.new_ones(len(atoms), 1))

    def _soft_target(self, target: Features, batch: Tree) -> Target:
        """Munchausen's target (Vieillard et al., 2020). Of the n steps, only the first gets its bonus."""
        settings, tau, actions = self._settings, self._settings.munchausen_tau, target.network.actions

        def log_policy(outputs: Tensor, role: str) -> Tensor:
            return actions.log_softmax(target.network.legal(self._head.values(outputs), batch[role]) / tau)

        now = log_policy(target.predict("obs", settings.quantiles).outputs, "obs")
        bonus = (tau * actions.taken(now.unsqueeze(2), batch["action"]).flatten()).clamp(min=settings.munchausen_clip)
        outputs = target.predict("next_obs", settings.quantiles).outputs
        following = log_policy(outputs, "next_obs")
        soft_atoms = self._head.atoms(outputs) - tau * following.nan_to_num(neginf=0).unsqueeze(2)
        atoms = back_up(batch["n_step_return"] + settings.munchausen_alpha * bonus, batch["discount"], soft_atoms)
        return Target(atoms, outputs, policy=following.exp() / len(actions.offsets))
