"""A deterministic policy and its critics, on one encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from apex.agents.dpg.traits import DpgSettings
from apex.agents.networks.actions import BoxNetwork
from apex.agents.networks.bodies import perceptron
from apex.agents.networks.encoders import Encoder
from apex.agents.settings import AgentSettings, NetworkSettings
from apex.core.spaces import EnvironmentSpec

_FIRST_ACTIONS = 0.01  # Scales the policy's last layer, so that it starts in the middle, where tanh has a slope.
_TWIN_LIKENESS = 0.99  # A twin that is an exact copy would get the same gradients, and stay one.


class DpgNetwork(BoxNetwork):
    def __init__(
        self, spaces: EnvironmentSpec, agent: AgentSettings, network: NetworkSettings, dpg: DpgSettings, *, critics: int
    ) -> None:
        assert spaces.bounds
        super().__init__(spaces.bounds)
        self.encoder = Encoder(spaces, network)
        features = self.encoder.features
        self.policy = perceptron(features, *dpg.policy_layers, spaces.actions, last_scale=_FIRST_ACTIONS)
        self.critics = nn.ModuleList(
            perceptron(features + spaces.actions, *dpg.critic_layers, agent.outputs) for _ in range(critics)
        )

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
