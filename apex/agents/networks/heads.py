"""Ways to read a network's outputs as a distribution of returns, each with its loss.

Shapes: B is the batch, A the actions, and N a head's outputs per action.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from apex.agents.losses import project_categorical, quantile_huber_loss, rescale_value, unrescale_value
from apex.agents.settings import AgentSettings
from apex.core.arrays import Array


class Target(NamedTuple):
    """A mixture over next actions of backed-up distributions. With a greedy choice, A is 1."""

    atoms: Tensor
    """[B, A, N], as returns."""
    outputs: Tensor
    """[B, A, N]: the target network's, from which the atoms were backed up."""
    policy: Tensor
    """[B, A]"""


def back_up(returns: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    """[B] and [B] onto atoms of [B, A, N]."""
    return torch.addcmul(returns.view(-1, 1, 1), discounts.view(-1, 1, 1), atoms)


class Head(ABC):
    """With value rescaling, the network predicts squashed returns. Only `squash` and the losses see those."""

    def __init__(self, settings: AgentSettings) -> None:
        self._rescales = settings.rescale_values

    def squash(self, returns: Tensor) -> Tensor:
        return rescale_value(returns) if self._rescales else returns

    def atoms(self, outputs: Tensor) -> Tensor:
        """The returns that the distribution sits on, [..., N]."""
        return unrescale_value(outputs) if self._rescales else outputs

    def expect(self, atoms: Tensor, outputs: Tensor) -> Tensor:
        """The mean of `atoms` under the probabilities that `outputs` stand for."""
        return atoms.mean(-1)

    def values(self, outputs: Tensor) -> Tensor:
        return self.expect(self.atoms(outputs), outputs)

    def lower(self, outputs: Tensor, others: Tensor) -> Tensor:
        """For each row of [B, N], the outputs whose mean is lower."""
        return torch.where((self.values(others) < self.values(outputs)).unsqueeze(1), others, outputs)

    def squash_array(self, returns: Array) -> Array:
        return rescale_value(torch.from_numpy(returns)).numpy() if self._rescales else returns

    def td_errors(self, values: Tensor, target: Target) -> Tensor:
        """[B], of the means and squashed."""
        return self.squash((target.policy * self.expect(target.atoms, target.outputs)).sum(1)) - self.squash(values)

    @abstractmethod
    def loss(self, outputs: Tensor, taus: Tensor | None, target: Target) -> Tensor:
        """[B], from the outputs [B, N] for the actions that were taken."""

    def _averaged(self, target: Target) -> Tensor:
        """The target's atoms, averaged over next actions and squashed: [B, N]."""
        return self.squash((target.policy.unsqueeze(2) * target.atoms).sum(1))


class ScalarHead(Head):
    """Half the squared TD error, as in Ape-X (Horgan et al., 2018)."""

    def loss(self, outputs: Tensor, taus: Tensor | None, target: Target) -> Tensor:
        return 0.5 * (outputs - self._averaged(target)).squeeze(1).square()


class QuantileHead(Head):
    """QR-DQN with its fixed levels, or IQN with the drawn ones (both Dabney et al., 2018)."""

    def __init__(self, settings: AgentSettings, device: torch.device) -> None:
        super().__init__(settings)
        self._midpoints = (torch.arange(settings.quantiles, device=device) + 0.5) / settings.quantiles
        self._kappa = settings.kappa

    def loss(self, outputs: Tensor, taus: Tensor | None, target: Target) -> Tensor:
        levels = self._midpoints if taus is None else taus
        return quantile_huber_loss(quantiles=outputs, taus=levels, targets=self._averaged(target), kappa=self._kappa)


class CategoricalHead(Head):
    """C51 (Bellemare et al., 2017). The loss is the KL divergence, so that as a priority it can reach 0."""

    def __init__(self, settings: AgentSettings, device: torch.device) -> None:
        super().__init__(settings)
        self._support = torch.linspace(settings.v_min, settings.v_max, settings.atoms, device=device)

    def atoms(self, outputs: Tensor) -> Tensor:
        return super().atoms(self._support).expand_as(outputs)

    def expect(self, atoms: Tensor, outputs: Tensor) -> Tensor:
        return (atoms * outputs.softmax(-1)).sum(-1)

    def loss(self, outputs: Tensor, taus: Tensor | None, target: Target) -> Tensor:
        probs = target.policy.unsqueeze(2) * target.outputs.softmax(-1)
        atoms = self.squash(target.atoms)
        wanted = project_categorical(atoms=atoms.flatten(1), probs=probs.flatten(1), support=self._support)
        return (torch.xlogy(wanted, wanted) - wanted * outputs.log_softmax(-1)).sum(-1)


def make_head(settings: AgentSettings, device: torch.device) -> Head:
    if settings.head == "scalar":
        return ScalarHead(settings)
    return CategoricalHead(settings, device) if settings.head == "c51" else QuantileHead(settings, device)
