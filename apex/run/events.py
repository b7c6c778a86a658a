"""Capped streams of what happened: episodes, the learner's metrics, and evaluations."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from apex.store.connection import as_dict

Stream = Literal["episodes", "metrics", "evaluations"]

STREAM_LENGTHS: dict[Stream, int] = {"episodes": 100_000, "metrics": 10_000, "evaluations": 10_000}
RETURN_WINDOW = 100
"""The episodes in "the mean return"."""
_COLUMNS = ("number", "event", "mean_return", "replay_size", "inserted", "sampled", "ratio", "learning_rate", "beta")


@dataclass(frozen=True)
class Event:
    id: str
    """Its place in the stream: the server's time in milliseconds, a dash and a count."""
    number: int
    """Counts the stream's events from 1, so that a reader can tell how many were trimmed."""
    env_steps: int
    learner_steps: int
    data: dict[str, Any]

    @property
    def time(self) -> float:
        return int(self.id.partition("-")[0]) / 1000

    @classmethod
    def from_entry(cls, entry_id: bytes, entry: list[bytes]) -> "Event":
        fields = as_dict(entry)
        number, env_steps, learner_steps = (int(fields[name]) for name in ("number", "env_steps", "learner_steps"))
        return cls(entry_id.decode(), number, env_steps, learner_steps, json.loads(fields["data"]))


def metric_name(name: str) -> str:
    """An agent's metric gets a prefix if a column of metrics.csv could have its name."""
    is_taken = name in _COLUMNS or str(name).startswith(("loss", "time")) or str(name).endswith(("_steps", "_second"))
    return f"agent_{name}" if is_taken else name
