"""What can be known of an agent without torch. That is enough to check a run's settings, and to supervise it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from gymnasium.spaces import Discrete

from apex.adders.sequences import SequenceSpec
from apex.agents.settings import AgentSettings
from apex.errors import UsageError

CRITIC_UNREAD = (
    *("agent.double", "agent.dueling", "agent.nois*", "agent.munchausen*", "agent.acting_quantiles"),
    *("agent.cosines", "network.hidden", "actor.noise_every", "agent.imitat*"),
)
"""The shared settings that mean nothing to a policy with critics."""


@dataclass(frozen=True)
class NoSettings:
    pass


class Traits:
    """The base of `Agent`. Only the first two attributes are public. The others name settings by glob patterns."""

    Settings: ClassVar[type[Any]] = NoSettings
    """A dataclass with defaults. Its fields are the settings in the section that has the agent's name."""
    action_spaces: ClassVar[tuple[type, ...]] = (Discrete,)
    """The kinds of Gymnasium space that the agent can act in."""

    unread_settings: ClassVar[tuple[str, ...]] = (
        *("agent.head", "agent.double", "agent.dueling", "agent.nois*", "agent.munchausen*", "agent.rescale_values"),
        *("agent.priority", "agent.*quantiles", "agent.cosines", "agent.kappa", "agent.atoms", "agent.v_m*"),
        *("network.hidden", "agent.imitat*"),
    )
    """Shared settings that mean nothing to it, and so must keep their defaults."""
    structural_settings: ClassVar[tuple[str, ...]] = ()
    """Those that shape its checkpoints or items, and so cannot change when a run resumes."""
    inherited_settings: ClassVar[tuple[str, ...]] = ("*",)
    """The options of its own section that `--start-from` takes along with the weights."""
    size_settings: ClassVar[tuple[str, ...]] = ()
    """The names to advise if its network is too large. Without them, it is built with no such check beforehand."""
    for_branches: ClassVar[dict[str, Any]] = {}
    """Changes to its default preset, for an action that has several branches."""
    learns_from_sequences: ClassVar[bool] = False
    is_default: ClassVar[bool] = False
    """Whether it is chosen for its kinds of action when the settings name no agent."""

    @classmethod
    def default_preset(cls, family: str, encoder: str, device: Callable[[], str]) -> dict[str, Any]:
        """`run.preset`, and changes to it. An agent without one gets that of a built-in agent for its actions."""
        return {}

    @classmethod
    def check_settings(cls, common: AgentSettings, own: Any) -> None:
        """Raises `UsageError` for settings that are valid each alone, but not together."""

    @classmethod
    def sequence_windows(cls, common: AgentSettings, own: Any) -> SequenceSpec | None:
        """None for an agent that learns from transitions."""
        return None


def refuse_implicit_critic(common: AgentSettings) -> None:
    if common.head == "iqn":
        raise UsageError(f"a critic of {common.kind} has no iqn head: set agent.head to scalar, c51 or qr")
