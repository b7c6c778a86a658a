"""From the stopwatches of a run's roles to the stage that holds it back."""

from collections.abc import Iterable, Mapping
from statistics import fmean

ACTOR_REMEDIES = {
    "environment": "add actors, or raise env.workers, or for Atari actor.threads",
    "inference": "add actors, raise actor.envs, or give actors --device cuda",
    "experience": "add actors",
    "queue": "raise actor.flush, so that each request to Redis carries more",
    "weights": "raise actor.pull_every, or set learner.publish_half",
}
LEARNER_REMEDIES = {
    "sample": "set learner.resident, or bring Redis nearer to the learner",
    "update": "give the learner a GPU or more learner.threads, or lower replay.samples_per_insert",
    "publish": "raise learner.publish_every and checkpoint.every",
}

Shares = Mapping[str, float]


def mean_shares(members: Iterable[Shares | None]) -> dict[str, float]:
    known = [shares for shares in members if shares]
    stages = dict.fromkeys(stage for shares in known for stage in shares)
    return {stage: round(fmean(shares.get(stage, 0) for shares in known), 3) for stage in stages}


def find_bottleneck(learner: Shares | None, actors: Shares) -> dict[str, str | float] | None:
    """The longest stage of the side that waits less. Without a throttle neither waits, and it is the learner's."""
    if not learner or not actors:
        return None
    is_learner = learner.get("throttle", 0) <= actors.get("throttle", 0)
    role, shares, remedies = (
        ("learner", learner, LEARNER_REMEDIES) if is_learner else ("actors", actors, ACTOR_REMEDIES)
    )
    stage = max(remedies, key=lambda stage: shares.get(stage, 0))
    return {"role": role, "stage": stage, "share": shares.get(stage, 0), "remedy": remedies[stage]}
