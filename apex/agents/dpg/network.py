"""A deterministic policy and its critics, on one encoder."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from apex.agents.dpg.traits import DpgSettings
from apex.agents.networks.bodies import dense_layers
from apex.agents.networks.encoders import Encoder
from apex.agents.settings import AgentSettings, NetworkSettings
from apex.experience.spaces import Spaces

_FIRST_ACTIONS = 0.01  # Scales the policy's last layer, so that it starts in the middle, where tanh has a slope.
_TWIN_LIKENESS = 0.99  # A twin that is an exact copy would get the same gradients, and stay one.


class DpgNetwork(nn.Module):
    """Inside it, an action is flat and lies in [-1, 1]: a unit action."""

    low: Tensor
    high: Tensor
    middle: Tensor
    reach: Tensor

    def __init__(
        self, spaces: Spaces, agent: AgentSettings, network: NetworkSettings, dpg: DpgSettings, *, critics: int
    ) -> None:
        super().__init__()
        assert spaces.bounds
        self.encoder = Encoder(spaces, network)
        self.policy = _mlp(self.encoder.features, *dpg.policy_layers, spaces.actions)
        self.critics = nn.ModuleList(
            _mlp(self.encoder.features + spaces.actions, *dpg.critic_layers, agent.outputs) for _ in range(critics)
        )
        with torch.no_grad():
            for parameter in self.policy[-1].parameters():
                parameter.mul_(_FIRST_ACTIONS)
        self._shape = spaces.bounds.shape
        low, high = np.array(spaces.bounds.low), np.array(spaces.bounds.high)
        for name, values in {"low": low, "high": high, "middle": (low + high) / 2, "reach": (high - low) / 2}.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32), persistent=False)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """The weights may have more critics or fewer. A missing twin starts near the first, whose values are learnt."""
        critics = tuple(f"critics.{index}." for index in range(len(self.critics)))
        missing = tuple(critic for critic in critics if not any(name.startswith(critic) for name in state_dict))
        kept = {name: tensor for name, tensor in self.state_dict().items() if name.startswith(missing)}
        given = {k: v for k, v in state_dict.items() if k.startswith(critics) or not k.startswith("critics.")}
        misfits = super().load_state_dict(kept | given, strict, assign)
        if missing == ("critics.1.",):
            for twin, first in zip(self.critics[1].parameters(), self.critics[0].parameters(), strict=True):
                twin.data.lerp_(first.data, _TWIN_LIKENESS)
        return misfits

    def choose(self, features: Tensor) -> Tensor:
        return torch.tanh(self.policy(features))

    def to_bounds(self, units: Tensor) -> Tensor:
        return (self.middle + self.reach * units).clamp(self.low, self.high).reshape(-1, *self._shape)

    def to_units(self, actions: Tensor) -> Tensor:
        return (actions.reshape(len(actions), -1) - self.middle) / torch.where(self.reach > 0, self.reach, 1)

    def critic_inputs(self, features: Tensor, units: Tensor) -> Tensor:
        """An element whose bounds are equal has only one value, whatever the policy says."""
        return torch.cat([features, units * self.reach.sign()], 1)


def _mlp(*sizes: int) -> nn.Sequential:
    return dense_layers(*sizes[:-1]).append(nn.Linear(sizes[-2], sizes[-1]))
