"""The Q-learning loss, over the steps of sequences. Shapes: B is the batch, and L the steps that are learnt from."""

from itertools import pairwise

import torch
from torch import Tensor

from apex.agents.contract import Losses, Tree
from apex.agents.dqn.network import QNetwork
from apex.agents.dqn.objective import Features, QObjective
from apex.agents.r2d2.network import RecurrentQNetwork
from apex.agents.r2d2.traits import R2d2Settings
from apex.core.spaces import MASK


class SequenceObjective:
    """Every step weighs the same, however short its sequence. Padding has no part in losses or priorities."""

    def __init__(self, transitions: QObjective, settings: R2d2Settings, *, has_masks: bool) -> None:
        self._transitions = transitions
        self._settings = settings
        self._has_masks = has_masks

    def __call__(self, online: QNetwork, target: QNetwork, batch: Tree) -> Losses:
        mask, flat = (
            batch["mask"],
            {name: batch[name].flatten(0, 1) for name in ("action", "n_step_return", "discount")},
        )
        for role in ("obs", "next_obs"):
            masks = batch["obs"][MASK][:, self._settings.burn_in :] if self._has_masks else None
            flat[role] = None if masks is None else {MASK: self._pick(masks, batch, role)}
        compared = self._transitions.compare(self._features(online, batch), self._features(target, batch), flat)
        losses, errors, values = (torch.where(mask, each.view(mask.shape), 0) for each in compared)
        share, steps = self._settings.max_share, mask.sum(1)
        priorities = share * errors.amax(1) + (1 - share) * errors.sum(1) / steps
        return Losses(losses.mean(1), priorities, {"value": values.sum() / steps.sum()})

    def _features(self, network: QNetwork, batch: Tree) -> Features:
        assert isinstance(network, RecurrentQNetwork)
        with torch.no_grad():
            states = self._burn_in(network, batch)
        outputs, _ = network.core.unroll(network.core_inputs(batch, slice(self._settings.burn_in, None)), states)
        return Features(network, lambda role: self._pick(outputs, batch, role))

    def _burn_in(self, network: RecurrentQNetwork, batch: Tree) -> Tensor:
        """Near an episode's start a prefix is shorter by whole periods, so a period is all real or all padding."""
        burn_in = self._settings.burn_in
        states: Tensor = batch["recurrent_state"] if network.state_size else batch["last_reward"][:, :0]
        if not (network.state_size and burn_in):
            return states
        inputs = network.core_inputs(batch, slice(burn_in))
        for start, stop in pairwise([0, *reversed(range(burn_in, 0, -self._settings.period))]):
            is_real = batch["burn_in"] >= burn_in - start
            states = torch.where(is_real.unsqueeze(1), network.core.unroll(inputs[:, start:stop], states)[1], states)
        return states

    def _pick(self, steps: Tensor, batch: Tree, role: str) -> Tensor:
        """[B * L, ...], from a value for each step after the burn-in: of the learnt steps, or of their next steps."""
        if role == "obs":
            return steps[:, : self._settings.length].flatten(0, 1)
        sequences = torch.arange(len(steps), device=steps.device).unsqueeze(1)
        return steps[sequences, batch["next_step"] - self._settings.burn_in].flatten(0, 1)
