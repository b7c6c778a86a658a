"""What holds a run back, and why it may not be learning."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from apex.run.events import RETURN_WINDOW, Event
from apex.run.state import Run, RunProgress

Shares = Mapping[str, float]
"""The share of a role's time that each stage takes."""

_ACTOR_REMEDIES = {
    "environment": "add actors or hosts, or raise actor.max_envs, or for Atari actor.threads",
    "inference": "add actors, raise actor.envs, or give actors --device cuda",
    "experience": "add actors",
    "queue": "raise actor.flush, so that each request to Redis carries more",
    "weights": "raise actor.pull_every, or set learner.publish_half",
}
_LEARNER_REMEDIES = {
    "sample": "set learner.resident, or bring Redis nearer to the learner",
    "update": "give the learner a GPU or more learner.threads, or set a lower replay.samples_per_insert",
    "publish": "raise learner.publish_every and checkpoint.every",
}
_LEAST_EPISODES = 5
METRIC_ROWS = 4  # The latest rows of metrics that findings go by.
_EARLIEST_UPDATE = 300  # Before this, a network is still much as it was initialised.
_STEPS_WITHOUT_REWARD = 5000
_MEAN_PER_ACTOR_EPSILON = 0.062
_COLLAPSED_SHARE = 0.98  # Of the greedy actions
_RUNAWAY_FACTOR = 5  # Times the largest value that the rewards allow
_CONCENTRATED_SHARE = 0.01  # Of the replay


def mean_shares(processes: Iterable[Shares | None]) -> dict[str, float]:
    known = [shares for shares in processes if shares]
    stages = dict.fromkeys(stage for shares in known for stage in shares)
    return {stage: round(fmean(shares.get(stage, 0) for shares in known), 3) for stage in stages}


def find_bottleneck(learner: Shares | None, actors: Shares) -> dict[str, str | float] | None:
    """Find the longest stage of the side that waits less. Without a rate limit neither waits, and it is the learner."""
    if not learner or not actors:
        return None
    if learner.get("throttle", 0) <= actors.get("throttle", 0):
        role, shares, remedies = "learner", learner, _LEARNER_REMEDIES
    else:
        role, shares, remedies = "actors", actors, _ACTOR_REMEDIES
    stage = max(remedies, key=lambda stage: shares.get(stage, 0))
    return {"role": role, "stage": stage, "share": shares.get(stage, 0), "remedy": remedies[stage]}


def find_faults(events: Sequence[Event], agent: dict[str, Any]) -> dict[str, str]:
    """Answer "why is it not learning?" from the latest rows of metrics. A finding must hold in each of them.

    `events` are oldest first, and `agent` is that section of the settings. The findings are by their kinds.
    """

    def column(name: str) -> list[float]:
        values = [event.data.get(name) for event in events if event.learner_steps >= _EARLIEST_UPDATE]
        known = [value for value in values if value is not None]
        return known if len(known) >= METRIC_ROWS - 1 else []

    found = {}
    limits = column("value_limit")
    if limits and not any(limits) and not any(column("mean_return")) and events[-1].env_steps >= _STEPS_WITHOUT_REWARD:
        found["no_reward"] = (
            f"no reward has been seen in {events[-1].env_steps:,} steps, so there is nothing to learn from: "
            "check that the environment pays, and if it pays rarely, try --demos"
        )
    epsilon = _MEAN_PER_ACTOR_EPSILON if agent.get("epsilon_ladder") else agent.get("epsilon", 0)
    shares = column("action_top_share")
    if epsilon < 0.4 and shares and min(shares) >= _COLLAPSED_SHARE * (1 - epsilon):
        found["one_action"] = (
            f"the policy has collapsed to one action, which it takes {shares[-1]:.0%} of the time: unless that is "
            "right here, check the rewards, lower optimizer.learning_rate, or raise agent.epsilon"
        )
    values = column("value")
    if any(limits) and values and min(map(abs, values)) > _RUNAWAY_FACTOR * max(limits):
        found["runaway_values"] = (
            f"the values are running away: they are near {values[-1]:,.3g}, and the rewards so far allow at most "
            f"{max(limits):,.3g}. Lower optimizer.learning_rate, or refresh the target network more slowly"
        )
    shares = column("effective_share")
    if shares and max(shares) < _CONCENTRATED_SHARE:
        found["concentrated_priorities"] = (
            f"a few items hold most of the priority, so the learner in effect draws from {shares[-1]:.2%} of the "
            "replay: look for outliers among the rewards and observations, or start again with a lower replay.alpha"
        )
    return found


def faults_in_episodes(run: Run, latest: Sequence[Event], progress: RunProgress) -> dict[str, str]:
    if len(latest) < _LEAST_EPISODES:
        return {}
    found = {}
    env = run.manifest.settings["env"]
    keys = [key for key in (*env["info_last"], *env["info_sum"]) if all(f"info_{key}" not in e.data for e in latest)]
    if keys:
        found["missing_info"] = (
            f"none of the last {len(latest)} episodes has a number under {', '.join(map(repr, keys))} in its info: "
            "check the spelling in env.info_last and env.info_sum"
        )
    returns = {episode.data["return"] for episode in latest}
    if len(returns) == 1 and any(returns) and progress.env_steps >= _STEPS_WITHOUT_REWARD:
        first = run.events("episodes", after="0-0", limit=RETURN_WINDOW)
        if first[0].number == 1 and returns == {episode.data["return"] for episode in first}:
            found["same_return"] = (
                f"the first and the latest episodes all gave {returns.pop():,g}, so there is nothing to learn from: "
                "check that the goal can be reached, and if it is reached rarely, try --demos"
            )
    return found
