"""Sends a run to an experiment tracker, from a process of its own, so that one that stalls holds nothing up."""

import json
import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from statistics import mean
from subprocess import DEVNULL
from typing import Any, get_args

from apex.core.files import replace_file
from apex.core.process import Parent, Subprocess
from apex.errors import ApexError, check_format
from apex.report.run_view import public_settings
from apex.report.streams import StreamCopier
from apex.report.tensorboard import numbers_of
from apex.report.trackers import TRACKERS, Tracker
from apex.run.checkpoints import Checkpoint
from apex.run.ending import Ending
from apex.run.events import Stream
from apex.run.folder import RunFolder
from apex.run.state import Run
from apex.store.connection import Store

log = logging.getLogger(__name__)

FORMAT = 1

_SECONDS_BETWEEN_SENDS = 2.0
_SECONDS_TO_RETRY = 60.0
_SECONDS_TO_FINISH = 45.0
"""A supervisor gives the learner 60 s to stop."""
_SECONDS_UNTIL_STALLED = 300.0


class Tracking:
    """The learner's handle on that process. It is started again if it fails or stalls, and then catches up."""

    def __init__(self, kind: str, run: Run, folder: RunFolder) -> None:
        self._kind = kind
        self._arguments = kind, run.store.url, run.name, folder.path
        self._has_warned = False
        self._child: Subprocess | None = None
        self._heard_at = -math.inf

    def step(self) -> None:
        silence = time.monotonic() - self._heard_at
        if self._child is None and silence > _SECONDS_TO_RETRY:
            self._start()
        elif self._child and silence > _SECONDS_UNTIL_STALLED:
            self._give_up(f"it has not answered for {silence:.0f} s")
        self._listen()

    def close(self) -> None:
        """Have the rest sent, with the delivered policy. The folder's ending must be written first."""
        self._listen()
        if self._child is None:
            self._start()
        if self._child:
            self._child.stop()
            code = self._child.wait(_SECONDS_TO_FINISH)
            self._has_warned = False
            if code is None:
                self._give_up(f"it did not finish within {_SECONDS_TO_FINISH:g} s")
            elif code:
                self._listen()
        self._kill()

    def _start(self) -> None:
        self._heard_at = time.monotonic()
        try:
            self._child = Subprocess(_track, *self._arguments, ignores_signals=True, stdout=DEVNULL)
        except OSError as error:
            self._give_up(str(error))

    def _listen(self) -> None:
        try:
            while self._child and self._child.poll():
                self._child.recv()
                self._heard_at = time.monotonic()
        except ApexError as error:
            self._give_up(str(error))

    def _give_up(self, cause: str) -> None:
        if not self._has_warned:
            log.warning("%s lacks some of the run: %s. Training does not depend on it", self._kind, cause)
        self._has_warned = True
        self._heard_at = time.monotonic()
        self._kill()

    def _kill(self) -> None:
        if self._child:
            self._child.kill()
            self._child.close()
        self._child = None


def _track(parent: Parent, kind: str, url: str, name: str, path: Path) -> None:
    folder = RunFolder(path)
    try:
        run = Run.open(Store(url, retry_timeout=_SECONDS_TO_RETRY), name)
        tracker = TRACKERS[kind](run.manifest.id, name, public_settings(run.manifest), path)
        sink = _Sink(tracker, path / f".{kind}.json", run.manifest.created)
        copiers = [StreamCopier(run, stream, folder.csv(stream), sink) for stream in get_args(Stream)]
        is_last = False
        while not is_last:
            is_last = parent.poll(_SECONDS_BETWEEN_SENDS)
            for copier in copiers:
                copier.catch_up(wholly=is_last)
            parent.send(None)
        tracker.finish(Ending.read(folder.ending) or Ending("stopped", ""), *_delivered(folder))
    except Exception as error:  # A tracker's library may raise anything.
        raise ApexError(f"{type(error).__name__}: {error}") from None


def _delivered(folder: RunFolder) -> tuple[Path | None, dict[str, float]]:
    path = folder.checkpoints.path(folder.checkpoints.delivered())
    if not path.is_file():
        return None, {}
    score = Checkpoint.read(path, header_only=True).score
    if score is None:
        return path, {}
    summary = {"score": score.mean, "ci_low": score.ci_low, "ci_high": score.ci_high, "env_steps": score.env_steps}
    return path, {f"delivered/{name}": value for name, value in summary.items()}


class _Sink:
    """Hands rows to a tracker, and records how far it has come. The episodes of each second become one mean."""

    def __init__(self, tracker: Tracker, record: Path, created: float) -> None:
        self._tracker = tracker
        self._record = record
        self._created = created
        self.written: dict[str, dict[str, str]] = {}
        with suppress(OSError, ValueError, KeyError):
            stored = json.loads(record.read_bytes())
            check_format(str(record), stored["format"], FORMAT)
            if stored["place"] == tracker.place:
                self.written = stored["written"]

    def add(self, stream: str, rows: Sequence[Mapping[str, Any]]) -> None:
        parts = [[row] for row in rows]
        if stream == "episodes":
            parts = [list(part) for _, part in groupby(rows, lambda row: str(row["time"]).partition(".")[0])]
        points = []
        for part in parts:
            with suppress(ValueError):  # A row of a file that someone has changed.
                points.append(
                    (int(part[-1]["env_steps"]), self._created + float(part[-1]["time"]), _means(stream, part))
                )
        self._tracker.log(points)
        self.written[stream] = {name: str(rows[-1][name]) for name in ("number", "event")}
        record = {"format": FORMAT, "place": self._tracker.place, "written": self.written}
        replace_file(self._record, json.dumps(record).encode())


def _means(stream: str, rows: Sequence[Mapping[str, Any]]) -> Mapping[str, float]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in numbers_of(row):
            if math.isfinite(value):
                columns.setdefault(f"{stream}/{name}", []).append(value)
    return {name: mean(values) for name, values in columns.items()}
