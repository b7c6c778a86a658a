"""Which settings may change when a run is resumed."""

from fnmatch import fnmatchcase

from apex.config.settings import Settings
from apex.store.errors import UsageError

_OPERATING = (
    *("run.steps", "run.stop_at_return", "run.time_limit", "replay.slack", "checkpoint.*", "eval.*"),
    *("learner.device", "learner.precision", "learner.threads", "learner.resident", "learner.*_every"),
    *("actor.envs", "actor.threads", "actor.pull_every", "actor.flush", "actor.max_block_age"),
)


def check_changes(stored: Settings, wanted: Settings) -> list[str]:
    """Describe the changes to how the run is operated. A change to the experiment itself is refused."""
    before, after = stored.values(), wanted.values()
    changes = {
        name: f"{name} from {before[name]!r} to {after[name]!r}" for name in before if before[name] != after[name]
    }
    if refused := [text for name, text in changes.items() if not _matches(name, _OPERATING)]:
        raise UsageError(
            f"resuming would change the experiment: {', '.join(refused)}. "
            "Leave these as they were, or start a new run with another --out and --run"
        )
    return list(changes.values())


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
