"""How actions are represented inside a network."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from apex.core.spaces import Bounds, EnvironmentSpec


class BoxNetwork(nn.Module):
    """Inside it, an action is flat and lies in [-1, 1]: a unit action."""

    low: Tensor
    high: Tensor
    middle: Tensor
    reach: Tensor

    def __init__(self, bounds: Bounds) -> None:
        super().__init__()
        self._shape = bounds.shape
        low, high = np.array(bounds.low), np.array(bounds.high)
        for name, values in {"low": low, "high": high, "middle": (low + high) / 2, "reach": (high - low) / 2}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def to_bounds(self, units: Tensor) -> Tensor:
        return (self.middle + self.reach * units).clamp(self.low, self.high).reshape(-1, *self._shape)

    def to_units(self, actions: Tensor) -> Tensor:
        return (actions.reshape(len(actions), -1) - self.middle) / torch.where(self.reach > 0, self.reach, 1)

    def critic_inputs(self, features: Tensor, units: Tensor) -> Tensor:
        """An element whose bounds are equal has only one value, whatever the policy says."""
        return torch.cat([features, units * self.reach.sign()], 1)


def frozen_call(critic: nn.Module, inputs: Tensor) -> Tensor:
    """Gradients reach the inputs, and not the critic's parameters."""
    outputs: Tensor = torch.func.functional_call(critic, {k: v.detach() for k, v in critic.named_parameters()}, inputs)
    return outputs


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
        """From [B, columns]."""
        return values[:, self.table].argmax(2) if self._is_branched else values.argmax(1)

    def taken(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """[B, columns, N] to [B, 1, N]."""
        if not self._is_branched:
            return outputs.gather(1, actions.view(-1, 1, 1).expand(-1, 1, outputs.shape[2]))
        columns = (actions + self.offsets).unsqueeze(2).expand(-1, -1, outputs.shape[2])
        return outputs.gather(1, columns).mean(1, keepdim=True)

    def log_softmax(self, scores: Tensor) -> Tensor:
        """Within each branch."""
        if not self._is_branched:
            return scores.log_softmax(1)
        return scores - scores[:, self.table].masked_fill(self.is_padding, -math.inf).logsumexp(2)[:, self.owners]

    def one_hot(self, actions: Tensor) -> Tensor:
        """With a 1 in each branch. A negative action gives all zeros."""
        return ((actions[..., self.owners] if self._is_branched else actions.unsqueeze(-1)) == self.numbers).float()
