"""Which settings may change when a run is resumed."""

from collections.abc import Sequence

from apex.config.settings import Settings, check_names, matches
from apex.errors import UsageError
from apex.run.withheld import PRIVATE_SETTINGS

OPERATING = (
    *("run.steps", "run.stop_at_return", "run.time_limit", "env.step_timeout", "replay.slack"),
    *("learner.device", "learner.precision", "learner.threads", "learner.resident", "learner.*_every"),
    *(
        "learner.compile",
        "learner.publish_half",
        "learner.priority_lag",
        "actor.overlap",
        "actor.compile",
        "actor.device",
    ),
    *("run.updates", "run.tensorboard", "env.workers", "env.info_*", "actor.throttle_between_episodes"),
    *("actor.envs", "actor.threads", "actor.pull_every", "actor.flush", "actor.max_block_age"),
    *("checkpoint.*", "eval.*", "env.spaces_from_actor", "actor.max_open_episodes", "actor.episode_timeout"),
)
"""They say how a run is operated, and not what the experiment is."""
NETWORK_SHAPING = (
    *("network.*", "agent.head", "agent.dueling", "agent.noisy", "agent.quantiles", "agent.cosines", "agent.atoms"),
    *("agent.kind", "agent.normalize_rewards", "agent.return_size"),
)
STRUCTURAL = (
    *NETWORK_SHAPING,
    "optimizer.name",
    "replay.capacity",
    "replay.shards",
    "replay.alpha",
    "replay.intervention_capacity",
)
"""They shape what is stored: the checkpoints, or the replay. An agent's traits may name more."""
_SCORING = ("env.*", "atari.*", "eval.metric", "eval.horizon", "eval.epsilon")
_NOT_SCORING = ("env.step_timeout", "env.workers", "env.spaces_from_actor")


def describe_changes(stored: Settings, wanted: Settings) -> dict[str, str]:
    before, after = stored.values(), wanted.values()
    changed = [name for name in before if before[name] != after.get(name, before[name])]
    described = {name: f"{name} from {before[name]!r} to {after[name]!r}" for name in changed}
    return described | {name: name for name in changed if name in PRIVATE_SETTINGS}  # They may hold a secret.


def changes_the_score(stored: Settings, wanted: Settings) -> bool:
    """Whether the same policy could score differently after these changes."""
    return any(matches(name, _SCORING) and not matches(name, _NOT_SCORING) for name in describe_changes(stored, wanted))


def check_changes(stored: Settings, wanted: Settings, allowed: Sequence[str]) -> None:
    """How a run is operated may change. The experiment itself may only where `allowed` names the setting."""
    check_names(allowed)
    changes, shaping = describe_changes(stored, wanted), (*STRUCTURAL, *stored.traits.structural_settings)
    if structural := [text for name, text in changes.items() if matches(name, shaping)]:
        raise UsageError(
            f"what the run has stored would no longer fit after changing {', '.join(structural)}: "
            "leave that as it was, or start a new run with another --out and --run"
        )
    if refused := [name for name in changes if not matches(name, (*OPERATING, *allowed))]:
        raise UsageError(
            f"resuming would change the experiment: {', '.join(changes[name] for name in refused)}. Start a new run "
            f"with another --out and --run, or add {' '.join(f'--allow-change {name}' for name in refused)}"
        )
