"""Answers "why is it not learning?" from the latest rows of metrics. A finding must hold in each of them."""

from collections.abc import Sequence
from typing import Any

from apex.run.events import Event

ROWS = 4
_UPDATES = 300
"""Before this many, a network is still much as it was drawn."""
_STEPS_WITHOUT_REWARD = 5000
_MEAN_OF_LADDER = 0.062
_COLLAPSED, _RUNAWAY, _CONCENTRATED = 0.98, 5, 0.01


def find_faults(events: Sequence[Event], agent: dict[str, Any]) -> dict[str, str]:
    """By their kinds. `events` are oldest first, and `agent` is that section of the settings."""

    def column(name: str) -> list[float]:
        values = [event.data.get(name) for event in events if event.learner_steps >= _UPDATES]
        return known if len(known := [value for value in values if value is not None]) >= ROWS - 1 else []

    found, limits = {}, column("value_limit")
    if limits and not any(limits) and not any(column("mean_return")) and events[-1].env_steps >= _STEPS_WITHOUT_REWARD:
        found["no_reward"] = (
            f"no reward has been seen in {events[-1].env_steps:,} steps, so there is nothing to learn from: "
            "check that the environment pays, and if it pays rarely, try --demos"
        )
    epsilon = _MEAN_OF_LADDER if agent.get("epsilon_ladder") else agent.get("epsilon", 0)
    if epsilon < 0.4 and (shares := column("action_top_share")) and min(shares) >= _COLLAPSED * (1 - epsilon):
        found["one_action"] = (
            f"the policy has collapsed to one action, which it takes {shares[-1]:.0%} of the time: unless that is "
            "right here, check the rewards, lower optimizer.learning_rate, or raise agent.epsilon"
        )
    if any(limits) and (values := column("value")) and min(map(abs, values)) > _RUNAWAY * max(limits):
        found["runaway_values"] = (
            f"the values are running away: they are near {values[-1]:,.3g}, and the rewards so far allow at most "
            f"{max(limits):,.3g}. Lower optimizer.learning_rate, or refresh the target network more slowly"
        )
    if (shares := column("effective_share")) and max(shares) < _CONCENTRATED:
        found["concentrated_priorities"] = (
            f"a few items hold most of the priority, so the learner in effect draws from {shares[-1]:.2%} of the "
            "replay: look for outliers among the rewards and observations, or start again with a lower replay.alpha"
        )
    return found
