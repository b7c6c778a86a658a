"""What an agent of your own needs. The names load lazily, since settings are checked without torch."""

from typing import TYPE_CHECKING

from apex.core.lazy import lazy_names

if TYPE_CHECKING:
    from apex.agents.agent import Agent
    from apex.agents.contract import Choice, Losses, OptimizerSpec
    from apex.agents.exploration import NoisyLinear

__all__ = ["Agent", "Choice", "Losses", "NoisyLinear", "OptimizerSpec"]

__getattr__ = lazy_names(
    __name__,
    Agent="agent",
    Choice="contract",
    Losses="contract",
    NoisyLinear="exploration",
    OptimizerSpec="contract",
)
