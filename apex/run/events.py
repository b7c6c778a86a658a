"""Capped streams of what happened: episodes, the learner's metrics, and evaluations."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal

from apex.core.migrations import upgrade_event
from apex.store.connection import as_dict

Stream = Literal["episodes", "metrics", "evaluations"]

STREAM_LENGTHS: dict[Stream, int] = {"episodes": 100_000, "metrics": 10_000, "evaluations": 10_000}
RETURN_WINDOW = 100
"""The episodes in "the mean return"."""
TEXT_COLUMNS = ("event",)
"""All other columns of the CSV files hold numbers."""
RESERVED_METRICS = (
    # Of every stream
    "time*",
    "*_steps",
    "number",
    *TEXT_COLUMNS,
    # Of the run
    "score",
    "mean_return",
    "*_second",
    "ratio",
    # Of the replay
    "replay_size",
    "inserted",
    "sampled",
    "sample_age",
    "effective_share",
    "value_limit",
    # Of the update
    "loss*",
    "learning_rate",
    "beta",
    # Of the actors
    "policy_lag",
    "obtained_return",
    "action_[-0-9]*",
    "action_mean_[0-9]",
    "action_std_[0-9]",
    "action_top_share",
)
"""The columns of metrics.csv that apex fills itself, as patterns with wildcards."""


@dataclass(frozen=True)
class Event:
    id: str
    """Its place in the stream: the server's time in milliseconds, a dash and a count."""
    number: int
    """Counts the stream's events from 1, so that a reader can tell how many were trimmed."""
    time: float
    """The seconds for which the run had been trained."""
    env_steps: int
    learner_steps: int
    data: dict[str, Any]

    @classmethod
    def from_entry(cls, entry_id: bytes, entry: list[bytes], run_created: float) -> "Event":
        fields = upgrade_event(as_dict(entry), entry_id.decode(), run_created)
        return cls(
            id=entry_id.decode(),
            number=int(fields["number"]),
            time=float(fields["time"]),
            env_steps=int(fields["env_steps"]),
            learner_steps=int(fields["learner_steps"]),
            data=json.loads(fields["data"]),
        )


@lru_cache(maxsize=1024)
def metric_name(name: str) -> str:
    """The column for an agent's metric: its name, with a prefix if apex has reserved that."""
    is_reserved = any(fnmatchcase(str(name), pattern) for pattern in RESERVED_METRICS)
    return f"agent_{name}" if is_reserved else name
