"""Records play as a .npz file of steps, which `--demos` and `apex replay import` take.

While it is being made, the file is a journal: it only grows, and so survives any end of its process. Finishing turns
it into a NumPy .npz file at the same path. See docs/format.md.
"""

import fcntl
import json
import os
import time
import weakref
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import gymnasium
import lz4.frame
import numpy as np

from apex.core.arrays import Array
from apex.core.files import absolute, is_locked, lock, replacing, writing
from apex.core.process import Parent, Subprocess
from apex.core.spaces import MASK, EnvironmentSpec
from apex.envs.convert import executed_action, observe, reward_of
from apex.envs.gym_spaces import describe, may_be_masked
from apex.envs.wrappers import MaskFromMethod
from apex.errors import FormatError, UsageError, check_format
from apex.replay.npz import write_column

FORMAT = 1
_MAGIC = b"apex recording "
_SIZE_BYTES = 8
_PIECE_BYTES = 4 << 20
"""How much of an unfinished episode may wait in memory."""


class PlayedStep(NamedTuple):
    """A step, as agents see observations and number actions."""

    observation: Array
    action: Any
    reward: float
    next_observation: Array
    terminated: bool


class Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Records whatever plays `env` into a new .npz file. Each episode is on disk as soon as it has ended.

    NumPy can read the file after `close`, after a `with` block, or once the process has ended.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], path: str | os.PathLike[str]) -> None:
        super().__init__(MaskFromMethod.if_needed(env))
        self._file = StepsFile(path)
        weakref.finalize(self, self._file.close)
        self._spaces: EnvironmentSpec | None = None

    def reset(self, **arguments: Any) -> Any:
        self._check_open()
        self._file.end_episode()
        raw, info = self.env.reset(**arguments)
        masks = may_be_masked(self.action_space)
        self._spaces = self._spaces or describe(
            "the environment", self.observation_space, self.action_space, frame_stack=1, masks=masks, info=info
        )
        self._seen = observe(self._spaces, raw, info, None).copy()
        return raw, info

    def step(self, action: Any) -> Any:
        self._check_open()
        spaces = self._spaces
        if spaces is None:
            raise UsageError("call reset before step")
        taken = spaces.flattened(action).copy()  # The environment may overwrite it.
        if spaces.mixed_choices and not spaces.has_choices(taken):  # It would be clipped like the floats.
            raise UsageError(f"the action is {action}, which the environment does not have")
        raw, reward, terminated, truncated, info = returned = self.env.step(action)
        executed = executed_action(spaces, info, self._seen)
        before = self._seen
        self._seen = observe(spaces, raw, info, None, is_last=terminated or truncated).copy()
        action = (taken if executed is None else executed).tolist()
        self._file.add_step(PlayedStep(before, action, reward_of(reward), self._seen, terminated), spaces)
        if terminated or truncated:
            self._file.end_episode()
        return returned

    def close(self) -> None:
        try:
            self._file.close()
        finally:
            super().close()

    def _check_open(self) -> None:
        if self._file.is_closed:
            raise UsageError(f"the recording {self._file.path} is finished: make a new Recorder, with another path")


class StepsFile:
    """A new recording, which has each episode on disk once it has ended. It never replaces a file."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.path = path = absolute(Path(name).expanduser())
        if path.suffix != ".npz":
            raise UsageError(f"cannot record to {name}: name a new .npz file")
        self._owner = os.getpid()
        self._rows: list[Array] = []
        self._dtype: np.dtype[Any] | None = None
        self._has_columns = False
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._file = path.open("xb", buffering=0)
            except FileExistsError:
                raise UsageError(f"cannot record to {path}, which exists: name a new .npz file") from None
        try:
            lock(self._file)
            self._append(b"%s%d\n" % (_MAGIC, FORMAT))
            self._finisher = Subprocess(_finish_after_exit, path, grace=None, ignores_signals=True)
        except OSError:
            self._file.close()
            path.unlink()
            raise

    @property
    def is_closed(self) -> bool:
        return self._file.closed

    def add_episode(self, steps: list[PlayedStep], spaces: EnvironmentSpec) -> None:
        for step in steps:
            self.add_step(step, spaces)
        self.end_episode()

    def add_step(self, step: PlayedStep, spaces: EnvironmentSpec) -> None:
        row = _row(step, spaces)
        if self._dtype is None:
            self._dtype = np.dtype([(name, np.asarray(value).dtype, np.shape(value)) for name, value in row.items()])
        self._rows.append(np.array(tuple(row.values()), self._dtype))
        if len(self._rows) > 1 and len(self._rows) * self._dtype.itemsize > _PIECE_BYTES:
            self._write(len(self._rows) - 1)  # The newest step may yet turn out to be its episode's last.

    def end_episode(self) -> None:
        """Put the episode on disk. Unless its last step has terminated, that step counts as truncated."""
        if self._rows:
            _mark_as_last(self._rows[-1])
            self._write(len(self._rows))

    def close(self) -> None:
        """Finish the recording. Closing it again does nothing, and neither does closing it in a forked child."""
        if self.is_closed or os.getpid() != self._owner:
            return
        with self._finisher:
            try:
                with self._file:
                    self.end_episode()
                    fcntl.flock(self._file, fcntl.LOCK_UN)  # A forked simulator may hold the file open.
                finish(self.path)
            except OSError as error:
                raise OSError(f"{error}. The episodes that were written are kept there, and apex reads them") from error

    def _write(self, count: int) -> None:
        """Append the oldest waiting steps as one compressed piece. The first piece follows a line with the dtype."""
        rows = np.stack(self._rows[:count])
        piece = lz4.frame.compress(rows.tobytes(), content_checksum=True)
        columns = b"" if self._has_columns else _columns_line(rows.dtype)
        self._append(columns + len(piece).to_bytes(_SIZE_BYTES, "little") + piece)
        self._has_columns = True
        del self._rows[:count]

    def _append(self, data: bytes) -> None:
        """Write and sync. If the disk takes only a part, that is removed, so that a later attempt can go on."""
        start = self._file.tell()
        with writing(self.path):
            try:
                while data:
                    data = data[self._file.write(data) :]
                os.fsync(self._file.fileno())
            except BaseException:
                self._file.truncate(self._file.seek(start))
                raise


def _row(step: PlayedStep, spaces: EnvironmentSpec) -> dict[str, Any]:
    """The step's value in each of the file's arrays."""
    row: dict[str, Any] = {"reward": float(step.reward), "terminated": bool(step.terminated), "truncated": False}
    action = spaces.for_env(step.action)
    row |= {part.name: part.of(action) for part in spaces.action_parts} or {"action": action}
    for prefix, observation in (("", step.observation), ("next_", step.next_observation)):
        for path, part in spaces.inputs.items():
            value = np.asarray(part.of(observation))
            row[f"{prefix}obs/{path}".rstrip("/")] = value[-1] if part.stacked else value
        if spaces.mask:
            name = MASK if spaces.mask == "info" else f"obs/{MASK}"
            row[prefix + name] = observation[MASK]
    return row


def _mark_as_last(step: Array) -> None:
    step["truncated"] = ~step["terminated"]


def _columns_line(dtype: np.dtype[Any]) -> bytes:
    columns = [(name, dtype[name].base.str, dtype[name].shape) for name in dtype.names or ()]
    return json.dumps(columns).encode() + b"\n"


def _finish_after_exit(recorder: Parent, path: Path) -> None:
    """Wait for the recording process to end, by whatever signal, and then finish its recording."""
    recorder.poll(None)
    while is_locked(path):  # A forked simulator may hold the file open.
        time.sleep(0.1)
    if is_journal(path):
        finish(path)


def finish(path: Path) -> int:
    """Turn a journal into a .npz file, or remove it if it has no step. Returns the number of steps."""
    with path.open("r+b") as held:
        if not lock(held):
            raise UsageError(f"{path} is still being recorded")
        count = sum(len(piece) for piece in read_journal(path))
        if not count:
            path.unlink()
            return 0
        dtype = next(read_journal(path)).dtype
        with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in dtype.names or ():
                pages = (piece[name] for piece in read_journal(path))
                write_column(archive, name, (count, *dtype[name].shape), dtype[name].base.name, pages)
    return count


def is_journal(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def read_journal(path: Path) -> Iterator[Array]:
    """Yield the steps in pieces. Each piece is an array of records, with a field for each of the recording's arrays."""
    with path.open("rb") as file:
        try:
            yield from _pieces(file, path)
        except (ValueError, TypeError, RuntimeError) as error:
            raise FormatError(f"{path} is damaged: {error}") from None


def _pieces(file: BinaryIO, path: Path) -> Iterator[Array]:
    check_format(str(path), int(file.readline(100).removeprefix(_MAGIC)), FORMAT)
    line = file.readline()
    if not line.endswith(b"\n"):
        return
    dtype = np.dtype([(name, kind, tuple(shape)) for name, kind, shape in json.loads(line)])
    following = _next_frame(file)
    while frame := following:
        piece = np.frombuffer(lz4.frame.decompress(frame, return_bytearray=True), dtype)
        following = _next_frame(file)
        if not following:
            _mark_as_last(piece[-1:])
        yield piece


def _next_frame(file: BinaryIO) -> bytes:
    """Read a compressed piece. It is empty at the end of the file, and if its writing was cut short."""
    size = int.from_bytes(file.read(_SIZE_BYTES), "little")
    left = os.fstat(file.fileno()).st_size - file.tell()
    return file.read(size) if size <= left else b""
