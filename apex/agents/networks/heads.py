"""Ways to read a network's outputs as a distribution of returns, each with its loss.

Shapes: B is the batch, A the actions, and N a head's outputs per action.
"""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from apex.agents.losses import project_categorical, quantile_huber_loss, rescale_value, unrescale_value
from apex.config.agents import AgentSettings
from apex.core.arrays import Array
from apex.core.spaces import EnvironmentSpec


class Target(NamedTuple):
    """A mixture over next actions of backed-up distributions. With a greedy choice, A is 1."""

    atoms: Tensor
    """[B, A, N], as returns."""
    outputs: Tensor
    """[B, A, N]: the target network's, from which the atoms were backed up."""
    policy: Tensor
    """[B, A]"""


def back_up(returns: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    """Apply the Bellman backup to atoms of [B, A, N], with returns and discounts of [B]."""
    return torch.addcmul(returns.view(-1, 1, 1), discounts.view(-1, 1, 1), atoms)


class Head(ABC):
    """Reads a network's outputs as a distribution of returns.

    With value rescaling, the network predicts squashed returns. Only `squash` and the losses see those.
    """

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
        """The squashed target's mean less the squashed `values`: [B]."""
        return self.squash((target.policy * self.expect(target.atoms, target.outputs)).sum(1)) - self.squash(values)

    @abstractmethod
    def loss(self, outputs: Tensor, taus: Tensor | None, target: Target) -> Tensor:
        """The loss of each row, from the outputs [B, N] for the actions that were taken."""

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


class QuantileLevels(nn.Module):
    """The levels at which an implicit quantile network predicts: random, or evenly spaced for values that repeat."""

    is_random = True

    def forward(self, features: Tensor, samples: int) -> Tensor:
        """[B, samples], for features of [B, width]."""
        if self.is_random:
            return torch.rand(features.shape[0], samples, dtype=features.dtype, device=features.device)
        return ((torch.arange(samples, device=features.device) + 0.5) / samples).expand(features.shape[0], -1)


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
        projected = project_categorical(atoms=atoms.flatten(1), probs=probs.flatten(1), support=self._support)
        return (torch.xlogy(projected, projected) - projected * outputs.log_softmax(-1)).sum(-1)


def make_head(settings: AgentSettings, device: torch.device) -> Head:
    if settings.head == "scalar":
        return ScalarHead(settings)
    return CategoricalHead(settings, device) if settings.head == "c51" else QuantileHead(settings, device)


class DiscreteActions(nn.Module):
    """Relates actions to the columns of a network's outputs, of which there is one for each choice of each branch.

    An action's value is the mean of its choices' values (Seyde et al., 2023), so the best is found branch by branch.
    """

    offsets: Tensor
    owners: Tensor
    table: Tensor
    numbers: Tensor
    is_padding: Tensor

    def __init__(self, spaces: EnvironmentSpec) -> None:
        super().__init__()
        branches = spaces.branches
        self._is_branched = bool(spaces.choices)
        arrays = {name: getattr(branches, name) for name in ("offsets", "owners", "table")}
        arrays["numbers"] = np.arange(spaces.actions) - branches.offsets[branches.owners]
        arrays["is_padding"] = np.arange(branches.table.shape[1]) >= branches.counts[:, None]
        for name, array in arrays.items():
            self.register_buffer(name, torch.tensor(array), persistent=False)

    def best(self, values: Tensor) -> Tensor:
        """The actions of the highest values, from values of [B, columns]."""
        return values[:, self.table].argmax(2) if self._is_branched else values.argmax(1)

    def taken(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Pick the outputs of these actions: [B, columns, N] to [B, 1, N]."""
        if not self._is_branched:
            return outputs.gather(1, actions.view(-1, 1, 1).expand(-1, 1, outputs.shape[2]))
        columns = (actions + self.offsets).unsqueeze(2).expand(-1, -1, outputs.shape[2])
        return outputs.gather(1, columns).mean(1, keepdim=True)

    def value_of(self, values: Tensor, actions: Tensor) -> Tensor:
        """Pick the values of these actions: [B, columns] to [B]."""
        return self.taken(values.unsqueeze(2), actions).flatten()

    def log_softmax(self, scores: Tensor) -> Tensor:
        """Log-probabilities of the choices within each branch, from scores of [B, columns]."""
        if not self._is_branched:
            return scores.log_softmax(1)
        return scores - scores[:, self.table].masked_fill(self.is_padding, -math.inf).logsumexp(2)[:, self.owners]

    def one_hot(self, actions: Tensor) -> Tensor:
        """A row of columns for each action, with a 1 in each branch. A negative action gives all zeros."""
        choices = actions[..., self.owners] if self._is_branched else actions.unsqueeze(-1)
        return (choices == self.numbers).float()
