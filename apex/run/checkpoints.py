"""Checkpoints: one safetensors file each, with a description and a checksum in its metadata."""

import json
import logging
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from apex.core.arrays import AVERAGE_PREFIX, WEIGHTS_PREFIX, Tensors, checksum, decode, encode, with_prefix
from apex.core.files import replace_file, writing
from apex.core.migrations import FORMAT, upgrade_checkpoint
from apex.errors import FormatError, NewerFormatError, ReplacedError, UsageError
from apex.run.evaluation import Score
from apex.run.manifest import RunManifest
from apex.run.state import Counters
from apex.run.withheld import restore

log = logging.getLogger(__name__)

_MAX_HEADER_BYTES = 100_000_000  # The limit of safetensors.
_OWN_CHECKSUM = "description_crc32"
_SUFFIX = ".safetensors"
_STAGING = ".learner-"


@dataclass(frozen=True)
class Checkpoint:
    manifest: RunManifest
    counters: Counters
    tensors: Tensors
    score: Score | None = None
    """The score of its `policy`."""
    is_deliverable: bool = True
    """False for one that cannot be trusted as a run's best, since it is from before evaluations chose that."""

    @property
    def policy(self) -> Tensors:
        """The weights that are scored and delivered: the network's, with their moving average where there is one."""
        return with_prefix(self.tensors, WEIGHTS_PREFIX) | with_prefix(self.tensors, AVERAGE_PREFIX)

    def to_bytes(self) -> bytes:
        described = {
            "format": FORMAT,
            "manifest": json.loads(self.manifest.to_json()),
            "counters": asdict(self.counters),
            "score": asdict(self.score) if self.score else None,
        }
        description = json.dumps(described | {_OWN_CHECKSUM: _description_checksum(described)})
        return encode(self.tensors, {"apex": description, "crc32": checksum(self.tensors, description)})

    @classmethod
    def read(cls, path: Path, *, header_only: bool = False) -> "Checkpoint":
        """Read and verify a checkpoint of any format. With `header_only`, its tensors may be left out."""
        what = f"checkpoint {path}"
        with path.open("rb") as file:  # Only once, since a learner may replace it at any moment.
            try:
                return cls._parse(file, path, what, header_only=header_only)
            except (ValueError, KeyError, TypeError) as error:
                raise FormatError(f"{what} is damaged, or was not written by apex: {error!r}") from None

    @classmethod
    def _parse(cls, file: BinaryIO, path: Path, what: str, *, header_only: bool) -> "Checkpoint":
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > _MAX_HEADER_BYTES:
            raise ValueError("its header is too large")
        metadata = json.loads(file.read(header_bytes))["__metadata__"]
        stored = json.loads(metadata["apex"])
        description = upgrade_checkpoint(stored, what)
        if header_only and description[_OWN_CHECKSUM]:
            tensors = {}
            is_whole = description[_OWN_CHECKSUM] == _description_checksum(stored)
        else:
            file.seek(0)
            tensors = decode(file.read(), what)
            is_whole = metadata["crc32"] == checksum(tensors, metadata["apex"])
        if not is_whole:
            raise FormatError(f"{what} is damaged: its checksum is wrong")
        return cls(
            manifest=restore(RunManifest.from_json(json.dumps(description["manifest"])), path),
            counters=Counters(**description["counters"]),
            tensors=tensors,
            score=Score(**description["score"]) if description["score"] else None,
            is_deliverable=description["deliverable"],
        )


def _description_checksum(described: dict[str, Any]) -> str:
    """A checksum of a description's other fields, which lets a reader trust them without reading the tensors."""
    others = {name: value for name, value in described.items() if name != _OWN_CHECKSUM}
    return checksum({}, json.dumps(others))


class Checkpoints:
    """A folder with `last`, `best` and the periodic `step-N`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._staging: Path | None = None

    def path(self, name: str | int) -> Path:
        return self.folder / (f"step-{name:09d}{_SUFFIX}" if isinstance(name, int) else f"{name}{_SUFFIX}")

    def steps(self) -> list[int]:
        names = (path.stem.removeprefix("step-") for path in self.folder.glob(f"step-*{_SUFFIX}"))
        return sorted(int(name) for name in names if name.isdecimal())

    def take_over(self, generation: int) -> None:
        """Shut out the learners of earlier generations, even one that is frozen in the middle of a save.

        Each moves its files in and out through a folder of its own, so taking that away stops it at one instant.
        """
        self._staging = self.folder / f"{_STAGING}{generation}"
        with writing(self.folder):
            self._staging.mkdir(parents=True, exist_ok=True)
            for other in list(self.folder.glob(f"{_STAGING}*")):
                number = other.name.removeprefix(_STAGING)
                if number.isdecimal() and int(number) < generation:
                    shutil.rmtree(other.rename(self._staging / other.name), ignore_errors=True)

    def save(self, checkpoint: Checkpoint, names: list[str | int], *, keep: int) -> None:
        """Save under each name, and delete all but the newest `keep` periodic ones."""
        content = checkpoint.to_bytes()
        staging = self._staging or self.folder
        if not any(self.folder.glob(f"{_STAGING}*")):  # Someone has deleted the checkpoints.
            staging.mkdir(parents=True, exist_ok=True)
        try:
            for name in names:
                replace_file(self.path(name), content, staging=staging)
            for step in self.steps()[:-keep]:
                self.path(step).rename(staging / ".old").unlink()
        except OSError:
            if not staging.exists():
                raise ReplacedError(f"another process has taken over as the learner of {self.folder.parent}") from None
            raise

    def load(self, name: str | None = None) -> Checkpoint:
        """Load "last", "best" or a learner step. Without a name, load the policy that the run delivers."""
        if name is None:
            name = self.delivered()
        elif name == "best" and not self.path("best").exists():  # Until an evaluation says otherwise.
            name = "last"
        path = self.path(int(name) if name.isdecimal() else name)
        if not path.is_file():
            present = [str(name) for name in self.names()]
            raise UsageError(f"{self.folder} has no checkpoint {name!r}: it has {', '.join(present) or 'none'}")
        return Checkpoint.read(path)

    def newest(self) -> Checkpoint | None:
        """Load `last`, or if that is missing or damaged, the newest of the others that is whole."""
        whole = []
        errors = []
        for name in self.names():
            try:
                whole.append(Checkpoint.read(self.path(name)))
            except NewerFormatError:
                raise  # Going on from an earlier one would overwrite it.
            except FormatError as error:
                errors.append(error)
            else:
                if name != "best":
                    break
        if errors and not whole:
            raise errors[0]
        for problem in errors:
            log.warning("%s; using an earlier checkpoint", problem)
        return max(whole, key=lambda checkpoint: checkpoint.counters.learner_steps, default=None)

    def header(self) -> Checkpoint | None:
        """Read the first checkpoint that has a sound header. Its tensors may be left out."""
        for name in self.names():
            try:
                return Checkpoint.read(self.path(name), header_only=True)
            except NewerFormatError:
                raise
            except (FormatError, OSError):
                continue
        return None

    def delivered(self) -> str:
        """The name of the checkpoint that is the run's result. Without evaluations, `best` may be of long ago."""
        best = self.path("best")
        if not best.is_file() or not Checkpoint.read(best, header_only=True).is_deliverable:
            return "last"
        newest = self.header()
        return "last" if newest and newest.manifest.settings["eval"]["share"] == 0 else "best"

    def names(self) -> list[str | int]:
        """The checkpoints that exist: last, best, then the periodic ones from the newest."""
        names: list[str | int] = ["last", "best", *reversed(self.steps())]
        return [name for name in names if self.path(name).is_file()]


def load_checkpoint(path: Path, name: str | None = None) -> Checkpoint:
    """Load a checkpoint's file, or the named checkpoint of a run's folder."""
    if not path.exists():
        raise UsageError(f"there is no run's folder or checkpoint at {path}")
    return Checkpoint.read(path) if path.is_file() else Checkpoints(path / "checkpoints").load(name)
