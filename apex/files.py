"""Paths that stay put, files that a crash or a full disk leaves whole, and locks."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from apex.errors import ApexError

_anchors: list[Path] = []


@contextmanager
def anchored() -> Iterator[None]:
    """Within this, `absolute` keeps to the present folder, wherever a simulator moves the process."""
    _anchors.append(anchor := Path.cwd())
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
    """An error of the disk in here names this file."""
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
    """Yields a file that takes the place of `path` once all of it is on disk. Until then it lies in `staging`."""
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


def try_lock(path: Path) -> BinaryIO | None:
    """The lock lasts until the file is closed, or its process ends. None if another holds it."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("wb")
    if _flock(file, fcntl.LOCK_EX):
        return file
    file.close()
    return None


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
