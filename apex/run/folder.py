"""A run's folder: which run it belongs to, and who may write into it."""

import json
import os
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from apex.core.files import absolute, is_locked, replace_file, replacing, try_lock, writing
from apex.core.migrations import FORMAT
from apex.errors import FormatError, UsageError, check_format
from apex.run.checkpoints import Checkpoints
from apex.store.snapshot import Snapshot


@dataclass(frozen=True)
class Label:
    """The content of run.json."""

    id: str
    created: float
    name: str
    redis: str
    """The server's address, without the password."""


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path = absolute(path)
        self.config = path / "config.toml"
        self.plot = path / "reward.png"
        self.report = path / "report.html"
        self.tensorboard = path / "tensorboard"
        self.steering = path / "steering.jsonl"
        self.ending = path / "ending.json"
        self.demos = path / "demos"
        self.interventions = path / "interventions"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.snapshot = Snapshot(path)
        self._label = path / "run.json"
        self._locks: dict[str, BinaryIO] = {}

    def csv(self, stream: str) -> Path:
        return self.path / f"{stream}.csv"

    def label(self) -> Label | None:
        if not self._label.is_file():
            return None
        try:
            stored = json.loads(self._label.read_bytes())
            check_format(str(self._label), stored["format"], FORMAT)
            return Label(str(stored["id"]), float(stored["created"]), str(stored["name"]), str(stored["redis"]))
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{self._label} is damaged: {error!r}") from None

    def require_label(self) -> Label:
        label = self.label()
        if label is None:
            raise UsageError(f"{self.path} is not a run's folder: it has no run.json")
        return label

    def check_owner(self, run_id: str | None, name: str) -> None:
        """Refuse a folder that holds anything but the results of this run. None stands for a new run."""
        label = self.label()
        if label is not None and label.id != run_id:
            raise UsageError(f"{self.path} holds another run than the server's {name!r}: choose another --out or --run")
        ours = [self.config, self.plot, self.report, self.checkpoints.folder, self.interventions, self.snapshot.rdb]
        ours += map(self.csv, ("episodes", "metrics", "evaluations", "changes"))
        found = next((path for path in ours if path.exists()), None)
        if label is None and found:
            raise UsageError(f"{found} exists, but {self.path} is not a run's folder: choose another --out")

    def adopt(self, label: Label) -> None:
        """Make this the run's folder. A run.json that says so already keeps its format, for a learner that is live."""
        self.check_owner(label.id, label.name)
        self.path.mkdir(parents=True, exist_ok=True)
        if self.label() != label:
            replace_file(self._label, json.dumps({"format": FORMAT, **asdict(label)}, indent=2).encode() + b"\n")

    def replace_privately(self, path: Path, content: bytes) -> None:
        """Write a file of this folder that no other user can open, not even while it is being written."""
        with (
            writing(path),
            tempfile.TemporaryDirectory(prefix=".private-", dir=self.path) as staging,
            replacing(path, staging=Path(staging)) as file,
        ):
            os.fchmod(file.fileno(), 0o600)
            file.write(content)

    def make_private(self, path: Path) -> None:
        """Shut other users out of a file of this folder, including those who have it open."""
        self.replace_privately(path, path.read_bytes())

    def try_lock(self, purpose: str) -> bool:
        """Take a lock unless another holds it. It lasts until `unlock`, or until this process ends."""
        if purpose in self._locks:
            return True
        lock = try_lock(self.path / f".{purpose}.lock")
        if lock:
            self._locks[purpose] = lock
        return lock is not None

    def is_in_use_by(self, purpose: str) -> bool:
        return is_locked(self.path / f".{purpose}.lock")

    def unlock(self, purpose: str) -> None:
        if file := self._locks.pop(purpose, None):
            file.close()
