"""Checkpoints: one safetensors file each, with a description and a checksum in its metadata."""

import json
import logging
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from apex.core.arrays import Tensors, checksum, decode, encode
from apex.core.files import replace_file, writing
from apex.errors import FormatError, NewerFormatError, ReplacedError, UsageError, check_format
from apex.run.evaluation import Score
from apex.run.manifest import RunManifest
from apex.run.state import Counters
from apex.run.withheld import restore

log = logging.getLogger(__name__)

FORMAT = 2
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
    """Of these very weights."""
    format: int = FORMAT
    """Of the file that it was read from."""

    def to_bytes(self) -> bytes:
        described = {"format": FORMAT, "manifest": json.loads(self.manifest.to_json())}
        described |= {"counters": asdict(self.counters), "score": self.score and asdict(self.score)}
        description = json.dumps(described | {_OWN_CHECKSUM: checksum({}, json.dumps(described))})
        return encode(self.tensors, {"apex": description, "crc32": checksum(self.tensors, description)})

    @classmethod
    def read(cls, path: Path, *, header_only: bool = False) -> "Checkpoint":
        """The file is opened once, since a learner may replace it at any moment."""
        what = f"checkpoint {path}"
        with path.open("rb") as file:
            size = file.read(8)
            header = file.read(min(int.from_bytes(size, "little"), _MAX_HEADER_BYTES))
            header_only = header_only and _OWN_CHECKSUM.encode() in header  # Otherwise only the whole can be checked.
            file.seek(0)
            tensors = {} if header_only else decode(file.read(), what)
        try:
            metadata = json.loads(header)["__metadata__"]
            stored = json.loads(metadata["apex"])
            check_format(what, stored["format"], FORMAT)
            if header_only:
                is_whole = stored.pop(_OWN_CHECKSUM) == checksum({}, json.dumps(stored))
            else:
                is_whole = metadata["crc32"] == checksum(tensors, metadata["apex"])
            if not is_whole:
                raise FormatError(f"{what} is damaged: its checksum is wrong")
            manifest = restore(RunManifest.from_json(json.dumps(stored["manifest"])), path)
            score = Score(**stored["score"]) if stored.get("score") else None
            return cls(manifest, Counters(**stored["counters"]), tensors, score, stored["format"])
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{what} is damaged, or was not written by apex: {error!r}") from None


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
                if (number := other.name.removeprefix(_STAGING)).isdecimal() and int(number) < generation:
                    shutil.rmtree(other.rename(self._staging / other.name), ignore_errors=True)

    def save(self, checkpoint: Checkpoint, names: list[str | int], *, keep: int) -> None:
        content, staging = checkpoint.to_bytes(), self._staging or self.folder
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
        """`name` is "last", "best" or a learner step. Without one, this is the policy that the run delivers."""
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
        """`last`, or if that is missing or damaged, the newest of the others that is whole."""
        whole, errors = [], []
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
        """The first that has a sound header. Its tensors may be left out."""
        for name in self.names():
            try:
                return Checkpoint.read(self.path(name), header_only=True)
            except NewerFormatError:
                raise
            except (FormatError, OSError):
                continue
        return None

    def delivered(self) -> str:
        """The name of the checkpoint that is the run's result.

        In format 1 the training returns chose `best`, and with evaluations turned off it may be of long ago.
        """
        if not self.path("best").is_file() or Checkpoint.read(self.path("best"), header_only=True).format == 1:
            return "last"
        newest = self.header()
        return "last" if newest and newest.manifest.settings["eval"].get("share") == 0 else "best"

    def names(self) -> list[str | int]:
        """Those that exist: last, best, then the periodic ones from the newest."""
        names: list[str | int] = ["last", "best", *reversed(self.steps())]
        return [name for name in names if self.path(name).is_file()]


def load_checkpoint(path: Path, name: str | None = None) -> Checkpoint:
    """`path` is a checkpoint's file, or a run's folder."""
    if not path.exists():
        raise UsageError(f"there is no run's folder or checkpoint at {path}")
    return Checkpoint.read(path) if path.is_file() else Checkpoints(path / "checkpoints").load(name)
