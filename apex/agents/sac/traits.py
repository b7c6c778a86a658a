"""What is known of the SAC agent without torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gymnasium.spaces import Box

from apex.agents.settings import AgentSettings, Positive, Real, Widths
from apex.agents.traits import CRITIC_UNREAD, Traits, refuse_implicit_critic


@dataclass(frozen=True)
class SacSettings:
    policy_layers: Widths = field(default_factory=lambda: [128, 128])
    """The widths of the policy's hidden layers, after the encoder."""
    critic_layers: Widths = field(default_factory=lambda: [256, 256])
    """The widths of each critic's hidden layers, which see the encoder's features and the action."""
    temperature: Positive = 0.1
    """The weight of the policy's entropy at the first update. From there it is learnt."""
    target_entropy: Real = -0.5
    """The entropy that the temperature steers to, in nats per element of an action whose range is from -1 to 1."""


class SacTraits(Traits):
    Settings = SacSettings
    action_spaces = (Box,)
    unread_settings = CRITIC_UNREAD
    structural_settings = ("sac.*_layers",)
    inherited_settings = ("*_layers",)
    size_settings = ("sac.policy_layers", "sac.critic_layers")
    is_default = True

    @classmethod
    def default_preset(cls, family: str, encoder: str, device: Callable[[], str]) -> dict[str, Any]:
        return {"run.preset": "sac"}

    @classmethod
    def check_settings(cls, common: AgentSettings, own: SacSettings) -> None:
        refuse_implicit_critic(common)


TRAITS = SacTraits
