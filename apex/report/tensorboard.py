"""A run's rows as TensorBoard scalars."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from apex.envs.registry import import_extra

_NOT_SCALARS = ("time", "env_steps", "actor", "number", "event")


class TensorBoard:
    """Steps are environment steps, or for a learner without actors, updates."""

    def __init__(self, folder: Path, created: float) -> None:
        self.is_new = not any(folder.glob("*tfevents*"))
        self._event = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard").Event
        writing = import_extra("tensorboard.summary.writer.event_file_writer", "tensorboard")
        self._writer = writing.EventFileWriter(str(folder), max_queue_size=10_000, flush_secs=5)
        self._created = created

    def add(self, stream: str, row: Mapping[str, Any]) -> None:
        step = int(row["env_steps"]) or int(row["learner_steps"])
        event = self._event(wall_time=self._created + float(row["time"]), step=step)
        for name, value in row.items():
            if name not in _NOT_SCALARS:
                with suppress(TypeError, ValueError):  # An empty cell.
                    event.summary.value.add(tag=f"{stream}/{name}", simple_value=float(value))
        self._writer.add_event(event)

    def flush(self) -> None:
        self._writer.flush()
