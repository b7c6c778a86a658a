"""What is known of the R2D2 agent without torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Interval

from apex.adders.sequences import SequenceSpec
from apex.agents.dqn.traits import QTraits
from apex.agents.settings import AgentSettings, Count, Share, Width
from apex.errors import UsageError


@dataclass(frozen=True)
class R2d2Settings:
    core: Literal["lstm", "gru"] | None = "lstm"
    """What remembers. Unset, a plain layer takes its place, which sees no last action or reward either."""
    size: Width = 512
    """The core's width."""
    sees_reward: bool = True
    """Show the core the last reward. Turn it off for a policy that will run where there are no rewards."""
    length: Annotated[int, Interval(ge=1, le=10_000)] = 80
    """The steps of a sequence that are learnt from."""
    period: Count = 40
    """The steps from the start of one sequence to that of the next."""
    burn_in: Annotated[int, Interval(ge=0, le=10_000)] = 40
    """The steps before a sequence that only bring its stored state up to date."""
    max_share: Share = 0.9
    """A sequence's priority is this share of its highest error, and the rest of its mean error."""

    @property
    def state_size(self) -> int:
        return self.size * {"lstm": 2, "gru": 1, None: 0}[self.core]


class R2d2Traits(QTraits):
    unread_settings = ("agent.imitat*",)
    Settings = R2d2Settings
    for_branches: ClassVar[dict[str, Any]] = {}
    learns_from_sequences = True
    inherited_settings = ("core", "size", "sees_reward")
    structural_settings = (
        "r2d2.core",
        "r2d2.size",
        "r2d2.sees_reward",
        "r2d2.length",
        "r2d2.period",
        "r2d2.burn_in",
        "agent.n_step",
    )
    size_settings = ("network.hidden", "r2d2.size")

    @classmethod
    def default_preset(cls, family: str, encoder: str, device: Callable[[], str]) -> dict[str, Any]:
        return {"run.preset": "r2d2" if family == "atari" else "r2d2-small"}

    @classmethod
    def check_settings(cls, common: AgentSettings, own: R2d2Settings) -> None:
        if own.period > own.length:
            raise UsageError(
                f"r2d2.period = {own.period} would skip steps: it may be at most r2d2.length, which is {own.length}"
            )

    @classmethod
    def sequence_windows(cls, common: AgentSettings, own: R2d2Settings) -> SequenceSpec:
        return SequenceSpec(
            burn_in=own.burn_in, length=own.length, n=common.n_step, period=own.period, state_size=own.state_size
        )


TRAITS = R2d2Traits
