"""A run's rows as TensorBoard scalars."""

import io
import json
import math
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from apex.core.files import replace_file
from apex.core.lazy import import_extra
from apex.run.events import TEXT_COLUMNS

_NOT_SCALARS = ("time", "env_steps", "actor", "number", *TEXT_COLUMNS)
_LARGEST = float(np.finfo(np.float32).max)


class TensorBoard:
    """Writes rows as scalars, against environment steps, or for a learner without actors, against updates.

    TensorBoard's own file writer is of no use here: it fails on a thread, and does not tell which events it wrote.
    """

    def __init__(self, folder: Path, created: float, last_rows: Mapping[str, Mapping[str, Any]]) -> None:
        """Open a new event file. If the record of what is written is lost, assume that it was up to `last_rows`."""
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{secrets.token_hex(4)}"
        self._record = folder / ".written.json"
        self._created = created
        self.written: dict[str, dict[str, str]] = {}
        """The `number` and `event` of each stream's last row."""
        with suppress(OSError, ValueError, AttributeError):
            if any(path.stat().st_size for path in folder.glob("*tfevents*")):
                self.written = _places(last_rows)
                self.written = _places(json.loads(self._record.read_bytes()))

    def add(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Writes all of the rows, or raises and writes none."""
        event = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard").Event
        self._path.parent.mkdir(exist_ok=True)
        size = self._path.stat().st_size if self._path.exists() else 0
        events = [] if size else [event(wall_time=time.time(), file_version="brain.Event:2")]
        for row in rows:
            with suppress(ValueError):  # A row of a file that someone has changed.
                step = int(row["env_steps"]) or int(row["learner_steps"])
                moment = self._created + float(row["time"])
                events.append(event(wall_time=moment, step=step, summary={"value": list(_scalars(stream, row))}))
        written = self.written | _places({stream: rows[-1]})
        try:
            with self._path.open("ab") as file:
                file.write(_records(events))
            replace_file(self._record, json.dumps(written).encode())
        except OSError:
            with suppress(OSError):
                os.truncate(self._path, size)
            raise
        self.written = written


def _places(rows: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, str]]:
    return {stream: {name: str(row.get(name)) for name in ("number", "event")} for stream, row in rows.items()}


def _scalars(stream: str, row: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for name, value in numbers_of(row):
        stored = min(max(value, -_LARGEST), _LARGEST) if math.isfinite(value) else value
        yield {"tag": f"{stream}/{name}", "simple_value": stored}


def numbers_of(row: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """The cells of a row that make curves."""
    for name, cell in row.items():
        if name not in _NOT_SCALARS and cell not in (None, ""):
            yield name, float(cell)


def _records(events: list[Any]) -> bytes:
    content = io.BytesIO()
    writer = import_extra("tensorboard.summary.writer.record_writer", "tensorboard").RecordWriter(content)
    for event in events:
        writer.write(event.SerializeToString())
    return content.getvalue()
