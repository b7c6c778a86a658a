"""Paths that stay put, files that a crash or a full disk leaves whole, outputs that spare other files, and locks."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from apex.errors import ApexError, UsageError

_anchors: list[Path] = []
_END_BYTES = 1 << 16
_RECORDING_MARK = rb"\Aapex recording |\APK.*terminated\.npy"
"""An unfinished recording, or a .npz file of steps."""


@contextmanager
def anchored() -> Iterator[None]:
    """Within this, `absolute` keeps to the present folder, wherever a simulator moves the process."""
    anchor = Path.cwd()
    _anchors.append(anchor)
    try:
        yield
    finally:
        _anchors.remove(anchor)
        os.chdir(anchor)


def absolute(path: str | os.PathLike[str] = ".") -> Path:
    """A path as the user meant it: from the folder in which the command was given."""
    return _anchors[0] / path if _anchors else Path(path).absolute()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make any error of the disk within this block name the file, and a remedy."""
    try:
        yield
    except OSError as error:
        if isinstance(error, ApexError):
            raise
        raise OSError(f"cannot write {path}: {disk_fault(error)}") from error


def disk_fault(error: OSError) -> str:
    if isinstance(error, IsADirectoryError | FileExistsError):
        return f"something else is in its place ({error.strerror}): move that away"
    return f"{error.strerror or error}: check the space and permissions of its folder"


@contextmanager
def replacing(path: Path, *, staging: Path | None = None) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once all of it is on disk. Until then it lies in `staging`."""
    partial = (staging or path.parent) / f".{path.name}.partial"
    with writing(path):
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes, *, staging: Path | None = None) -> None:
    with replacing(path, staging=staging) as file:
        file.write(content)


@dataclass(frozen=True)
class Output:
    """A file that the user has named for a command to write.

    It takes the place of an earlier output of that command, and of any other file only with `overwrite`.
    It never takes the place of a recording, since play may be impossible to repeat.
    """

    path: Path
    mark: bytes
    """A regular expression that finds the command's own mark in the first or last 64 KiB of its outputs."""
    overwrite: bool = False

    def check(self) -> None:
        """Raise `UsageError` if another file is in the way. Call it before long work, so that none is wasted."""
        if not self.path.exists():
            return
        if not self.path.is_file():
            raise UsageError(f"{self.path} is not a regular file: choose another name")
        ends = _both_ends(self.path)
        if not ends or re.search(self.mark, ends, re.DOTALL):
            return
        if re.search(_RECORDING_MARK, ends, re.DOTALL):
            raise UsageError(f"{self.path} is a recording, which is never replaced: choose another name")
        if not self.overwrite:
            raise UsageError(
                f"{self.path} exists, and is not an earlier output of this command: "
                "choose another name, or add --overwrite (overwrite=True in Python)"
            )

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Yield a file that appears at the path once all of it is on disk."""
        self.check()
        with writing(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as file:
            yield file
            self.check()  # Another file may have appeared meanwhile.


def _both_ends(path: Path) -> bytes:
    with path.open("rb") as file:
        head = file.read(_END_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(len(head), size - _END_BYTES))
        return head + file.read(_END_BYTES)


def try_lock(path: Path) -> BinaryIO | None:
    """Open and lock a file, until it is closed or this process ends. None if another holds the lock."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("wb")
    if lock(file):
        return file
    file.close()
    return None


def lock(file: BinaryIO) -> bool:
    """Lock an open file until it is closed. False if another holds the lock."""
    return _flock(file, fcntl.LOCK_EX)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _flock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _flock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
