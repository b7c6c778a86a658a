"""What is known of the Q-learning agent without torch. Its settings are in the shared section, `agent`."""

from collections.abc import Callable
from typing import Any, ClassVar

from gymnasium.spaces import Discrete, MultiDiscrete

from apex.agents.traits import Traits


class QTraits(Traits):
    action_spaces = (Discrete, MultiDiscrete)
    unread_settings: ClassVar[tuple[str, ...]] = ()
    size_settings: ClassVar[tuple[str, ...]] = ("network.hidden",)

    @classmethod
    def default_preset(cls, family: str, encoder: str, device: Callable[[], str]) -> dict[str, Any]:
        if family == "atari":
            return {"run.preset": "atari-gpu" if device() == "cuda" else "atari-cpu"}
        if family == "minatar":
            return {"run.preset": "minatar"}
        # Both of these predict quantiles, which suit rewards of any size and sign.
        if encoder == "small":
            in_any_units = {"agent.normalize_rewards": True, "network.normalize_observations": True}
            return {"run.preset": "atari-cpu", "agent.reward_clip": None, "network.merge_width": 256, **in_any_units}
        return {"run.preset": "control", "network.encoder": encoder}


TRAITS = QTraits
