"""What is known of the Q-learning agent without torch. Its settings are in the shared section, `agent`."""

from collections.abc import Callable
from typing import Any, ClassVar

from gymnasium.spaces import Discrete, MultiDiscrete

from apex.agents.traits import Traits


class QTraits(Traits):
    action_spaces = (Discrete, MultiDiscrete)
    unread_settings: ClassVar[tuple[str, ...]] = ()
    size_settings: ClassVar[tuple[str, ...]] = ("network.hidden",)
    # One choice moves the return only by its branch's share. Larger, steadier values keep that above the optimizer's
    # noise, and random choices go on trying what noisy layers soon give up.
    for_branches: ClassVar[dict[str, Any]] = {
        "agent.head": "scalar",
        "agent.return_size": 50,
        "agent.imitation_margin": 2.5,
        "agent.target_every": 250,
        "agent.n_step": 2,
        "agent.noisy": False,
        "agent.epsilon_ladder": True,
    }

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
        # In a grid, many actions change nothing, and only the discount makes those worse than the best. If that gap is
        # smaller than the values' errors, a policy without random actions repeats one of them for ever.
        on_grids = {"agent.gamma": 0.95, "agent.epsilon_ladder": True} if encoder == "minatar" else {}
        return {"run.preset": "control", "network.encoder": encoder, **on_grids}


TRAITS = QTraits
