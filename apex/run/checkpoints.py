"""Checkpoints: one safetensors file each, with a description and a checksum in its metadata."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors

from apex.run.manifest import RunManifest
from apex.run.progress import Counters
from apex.run.tensors import Tensors, checksum, decode, encode
from apex.store.errors import FormatError, NewerFormatError, UsageError, check_format
from apex.store.files import replace_file

log = logging.getLogger(__name__)

FORMAT = 1
_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Checkpoint:
    manifest: RunManifest
    counters: Counters
    best: tuple[int, float]
    """The run's best score so far: how many episodes it is the mean of, and that mean."""
    tensors: Tensors

    def to_bytes(self) -> bytes:
        described = {"manifest": json.loads(self.manifest.to_json()), "counters": asdict(self.counters)}
        description = json.dumps({"format": FORMAT, **described, "best": self.best})
        return encode(self.tensors, {"apex": description, "crc32": checksum(self.tensors, description)})

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        what = f"checkpoint {path}"
        tensors = decode(path.read_bytes(), what)
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata()
            stored = json.loads(metadata["apex"])
            check_format(what, stored["format"], FORMAT)
            if metadata["crc32"] != checksum(tensors, metadata["apex"]):
                raise FormatError(f"{what} is damaged: its checksum is wrong")
            manifest = RunManifest.from_json(json.dumps(stored["manifest"]))
            episodes, mean = stored["best"]
            return cls(manifest, Counters(**stored["counters"]), (episodes, mean), tensors)
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError(f"{what} is damaged, or was not written by apex: {error!r}") from None


class Checkpoints:
    """A folder with `last`, `best` and the periodic `step-N`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, name: str | int) -> Path:
        return self.folder / (f"step-{name:09d}{_SUFFIX}" if isinstance(name, int) else f"{name}{_SUFFIX}")

    def steps(self) -> list[int]:
        names = (path.stem.removeprefix("step-") for path in self.folder.glob(f"step-*{_SUFFIX}"))
        return sorted(int(name) for name in names if name.isdecimal())

    def save(self, checkpoint: Checkpoint, names: list[str | int], *, keep: int) -> None:
        content = checkpoint.to_bytes()
        self.folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            replace_file(self.path(name), content)
        for step in self.steps()[:-keep]:
            self.path(step).unlink()

    def load(self, name: str) -> Checkpoint:
        """`name` is "last", "best" or a learner step."""
        path = self.path(int(name) if name.isdecimal() else name)
        if not path.is_file():
            present = [str(name) for name in self._names()]
            raise UsageError(f"{self.folder} has no checkpoint {name!r}: it has {', '.join(present) or 'none'}")
        return Checkpoint.read(path)

    def newest(self) -> Checkpoint | None:
        """`last`, or if that is missing or damaged, the newest of the others that is whole."""
        whole, errors = [], []
        for name in self._names():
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

    def manifest(self) -> RunManifest | None:
        """That of `last`, if it is there and whole."""
        with suppress(FormatError, OSError):
            return Checkpoint.read(self.path("last")).manifest
        return None

    def _names(self) -> list[str | int]:
        """Those that exist: last, best, then the periodic ones from the newest."""
        names: list[str | int] = ["last", "best", *reversed(self.steps())]
        return [name for name in names if self.path(name).is_file()]


def load_checkpoint(path: Path, name: str = "last") -> Checkpoint:
    """`path` is a checkpoint's file, or a run's folder."""
    if not path.exists():
        raise UsageError(f"there is no run's folder or checkpoint at {path}")
    return Checkpoint.read(path) if path.is_file() else Checkpoints(path / "checkpoints").load(name)
