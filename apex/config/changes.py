"""Which settings may change when a run is resumed."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from apex.config.settings import Settings, check_names
from apex.store.errors import UsageError

_OPERATING = (
    *("run.steps", "run.stop_at_return", "run.time_limit", "env.step_timeout", "replay.slack"),
    *("learner.device", "learner.precision", "learner.threads", "learner.resident", "learner.*_every"),
    *("learner.compile", "learner.publish_half", "actor.overlap", "actor.throttle_between_episodes"),
    *("run.updates", "run.tensorboard", "env.workers", "env.info_*"),
    *("actor.envs", "actor.threads", "actor.pull_every", "actor.flush", "actor.max_block_age"),
    *("checkpoint.*", "eval.*"),
)
_STRUCTURAL = (
    *("network.*", "optimizer.name", "replay.capacity", "replay.shards", "replay.alpha"),
    *("agent.head", "agent.dueling", "agent.noisy", "agent.quantiles", "agent.cosines", "agent.atoms"),
    *("agent.kind", "dpg.*_layers", "dpg.twin_critics"),
    *("r2d2.core", "r2d2.size", "r2d2.sees_reward", "r2d2.length", "r2d2.period", "r2d2.burn_in"),
)
"""They shape what is stored: the checkpoints, or the replay."""


def is_operating(name: str) -> bool:
    """Whether a setting says how a run is operated, and not what the experiment is."""
    return _matches(name, _OPERATING)


def describe_changes(stored: Settings, wanted: Settings) -> dict[str, str]:
    before, after = stored.values(), wanted.values()
    return {name: f"{name} from {before[name]!r} to {after[name]!r}" for name in before if before[name] != after[name]}


def check_changes(stored: Settings, wanted: Settings, allowed: Sequence[str]) -> None:
    """How a run is operated may change. The experiment itself may only where `allowed` names the setting."""
    check_names(dict.fromkeys(allowed))
    changes = describe_changes(stored, wanted)
    shaping = (*_STRUCTURAL, "agent.n_step") if stored.agent.kind == "r2d2" else _STRUCTURAL
    if structural := [text for name, text in changes.items() if _matches(name, shaping)]:
        raise UsageError(
            f"what the run has stored would no longer fit after changing {', '.join(structural)}: "
            "leave that as it was, or start a new run with another --out and --run"
        )
    if refused := [name for name in changes if not _matches(name, (*_OPERATING, *allowed))]:
        raise UsageError(
            f"resuming would change the experiment: {', '.join(changes[name] for name in refused)}. Start a new run "
            f"with another --out and --run, or add {' '.join(f'--allow-change {name}' for name in refused)}"
        )


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
