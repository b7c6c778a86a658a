"""What is known of the DPG agent without torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from apex.agents.settings import AgentSettings, NonNegative, Positive, Widths
from apex.agents.traits import CRITIC_UNREAD, Traits, refuse_implicit_critic
from apex.core.arrays import Array


@dataclass(frozen=True)
class DpgSettings:
    policy_layers: Widths = field(default_factory=lambda: [256, 256])
    """The widths of the policy's hidden layers, after the encoder."""
    critic_layers: Widths = field(default_factory=lambda: [256, 256])
    """The widths of a critic's hidden layers, which see the encoder's features and the action."""
    sigma: NonNegative = 0.3
    """The Gaussian noise on an actor's actions, where 1 is from the middle of the range to a bound."""
    sigma_ladder: bool = False
    """Give each environment its own noise, from twice sigma down to an eighth of it."""
    twin_critics: bool = False
    """Train two critics, and bootstrap from the one that expects less."""
    smoothing: NonNegative = 0.0
    """The Gaussian noise on a target's action, in the units of sigma."""
    smoothing_clip: Positive = 0.5
    """The most that this noise moves an action."""

    def sigmas(self, positions: Array) -> Array:
        """For the environments at these positions on the ladder of exploration."""
        return self.sigma * 2.0 ** (1 - 4 * positions) if self.sigma_ladder else np.full(len(positions), self.sigma)


class DpgTraits(Traits):
    Settings = DpgSettings
    action_spaces = (Box,)
    unread_settings = CRITIC_UNREAD
    structural_settings = ("dpg.*_layers", "dpg.twin_critics")
    inherited_settings = ("*_layers",)
    size_settings = ("dpg.policy_layers", "dpg.critic_layers")

    @classmethod
    def default_preset(cls, family: str, encoder: str, device: Callable[[], str]) -> dict[str, Any]:
        return {"run.preset": "dpg"}

    @classmethod
    def check_settings(cls, common: AgentSettings, own: DpgSettings) -> None:
        refuse_implicit_critic(common)


TRAITS = DpgTraits
