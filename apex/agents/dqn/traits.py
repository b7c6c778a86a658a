"""What is known of the Q-learning agent without torch. Its settings are in the shared section, `agent`."""

from collections.abc import Callable
from typing import Any, ClassVar

from apex.agents.traits import Traits


class QTraits(Traits):
    unread_settings = ()
    size_settings: ClassVar[tuple[str, ...]] = ("network.hidden",)

    @classmethod
    def default_preset(cls, family: str, encoder: str, device: Callable[[], str]) -> dict[str, Any]:
        if family == "atari":
            return {"run.preset": "atari-gpu" if device() == "cuda" else "atari-cpu"}
        if family == "minatar":
            return {"run.preset": "minatar"}
        # Both of these predict quantiles, which suit rewards of any size and sign.
        if encoder == "small":
            return {"run.preset": "atari-cpu", "agent.reward_clip": None}
        return {"run.preset": "control", "network.encoder": encoder}


TRAITS = QTraits
