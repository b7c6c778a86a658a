"""Carries the user's files to other hosts: the folders from which this process has imported the user's modules.

What is not carried is replaced by a link to where it lies here, so a host that shares the file system still finds it.
"""

import logging
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from apex.core.files import absolute
from apex.envs.isolation import CodeBundle

log = logging.getLogger(__name__)

_MAX_BYTES = 64 << 20
_LEAST_BYTES_PER_FILE = 8 << 10
"""Each file counts as at least this much, which bounds their number too."""
_NEVER_CARRIED = ("run.json", "pyvenv.cfg", "conda-meta")
"""What marks the folder of a run, or of a Python installation."""


@dataclass
class CarriedCode:
    """A `CodeBundle`, with the files that it needs. All paths are the sender's, and absolute."""

    code: CodeBundle
    working_folder: Path
    first: list[Path] = field(default_factory=list)
    """The folders that go before the installed packages on `sys.path`."""
    last: list[Path] = field(default_factory=list)
    """Those that go after them."""
    files: dict[Path, tuple[int, bytes]] = field(default_factory=dict)
    """The mode and the content of each."""
    links: set[Path] = field(default_factory=set)
    _room: int = _MAX_BYTES

    @classmethod
    def pack(cls, code: CodeBundle) -> Self:
        """Read the files. The bundle's modules must have been imported."""
        carried = cls(code, absolute().resolve())
        if not (code.imports or code.pickled):
            return carried
        folders = _users_folders(with_script=code.pickled is not None)
        entries = [absolute(entry).resolve() for entry in sys.path]
        installed_at = next((index for index, entry in enumerate(entries) if _is_site(entry)), len(entries))
        carried.first = [entry for entry in dict.fromkeys(entries[:installed_at]) if entry in folders]
        carried.last = sorted(folders - {*carried.first})
        for folder in sorted(folders, reverse=True):  # An inner folder goes first, so that it is sure to have room.
            carried._add_folder(folder)
        return carried

    def unpack(self, target: Path) -> CodeBundle:
        """Write the files under `target`, and return the bundle as it is to be loaded on this host."""
        for folder in (*self.first, *self.last):
            _under(target, folder).mkdir(parents=True, exist_ok=True)
        for path, (mode, content) in self.files.items():
            copy = _under(target, path)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
            copy.chmod(mode)
        for path in self.links:
            link = _under(target, path)
            if not link.exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
        first = [str(_under(target, folder)) for folder in self.first]
        last = [str(_under(target, folder)) for folder in self.last]
        imports = tuple(self._import_under(target, module) for module in self.code.imports)
        return replace(self.code, imports=imports, path=(*first, *sys.path, *last))

    def locate(self, target: Path, path: Path) -> Path:
        """Return where a path of the sender's lies, once the files are unpacked under `target`."""
        is_carried = any(path.is_relative_to(folder) for folder in (*self.first, *self.last))
        return _under(target, path) if is_carried else path

    def _import_under(self, target: Path, module: str) -> str:
        if module.endswith(".py"):
            return str(self.locate(target, (self.working_folder / module).resolve()))
        if os.sep in module:
            folder = (self.working_folder / module).parent.resolve()
            return str(self.locate(target, folder) / Path(module).name)
        return module

    def _add_folder(self, folder: Path) -> None:
        """Add its modules and packages, and then each other file or folder for which there is room as a whole."""
        for entry in sorted(folder.iterdir(), key=lambda entry: (entry.suffix != ".py", not _is_package(entry), entry)):
            if _stays(entry):
                self.links.add(entry)
            elif _is_package(entry):
                self._add_folder(entry)
            elif not self._add_if_it_fits(entry):
                log.warning("%s is too large to carry: other hosts find it only if they have it at that path", entry)
                self.links.add(entry)

    def _add_if_it_fits(self, entry: Path) -> bool:
        room = self._room
        found = []
        for path in _walk(entry):
            if path not in self.files:
                room -= _LEAST_BYTES_PER_FILE + (0 if _stays(path) else path.stat().st_size)
                found.append(path)
            if room < 0:
                return False
        self._room = room
        for path in found:
            if _stays(path):
                self.links.add(path)
            else:
                self.files[path] = path.stat().st_mode & 0o777, path.read_bytes()
        return True


def _users_folders(*, with_script: bool) -> set[Path]:
    """Return the folders that hold the imported modules which are neither installed nor part of Python or apex."""
    folders = set[Path]()
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if hasattr(module, "__dict__") else None  # Some modules load on any access.
        is_ours = name.partition(".")[0] in ("apex", "__main__", "__mp_main__")
        if spec and spec.has_location and spec.name == name and not is_ours:
            origin = Path(spec.origin)
            depth = name.count(".") + (origin.stem == "__init__")
            folders.update(origin.parents[depth : depth + 1])
    if with_script:  # A function of the script may import its neighbours only when it is called.
        script = getattr(sys.modules["__main__"], "__file__", None)
        folders.add(absolute(script).parent if script else absolute())
    python = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "scripts")]
    resolved = {folder.resolve() for folder in folders if folder.is_dir()}
    return {folder for folder in resolved if not (_is_site(folder) or any(map(folder.is_relative_to, python)))}


def _is_site(folder: Path) -> bool:
    return "site-packages" in folder.parts or "dist-packages" in folder.parts


def _is_package(path: Path) -> bool:
    return os.path.isfile(path / "__init__.py")  # noqa: PTH113 (`Path.is_file` raises in a folder that is closed)


def _stays(path: Path) -> bool:
    """Whether it is hidden, unreadable, made by Python or by a run, or neither a file nor a folder."""
    if path.name.startswith(".") or path.name == "__pycache__" or not os.access(path, os.R_OK):
        return True
    if path.is_dir():
        return not os.access(path, os.X_OK) or any((path / mark).exists() for mark in _NEVER_CARRIED)
    return not path.is_file()


def _walk(path: Path) -> Iterator[Path]:
    """Yield the files at or under a path. A folder that stays is yielded itself."""
    if path.is_dir() and not _stays(path):
        for entry in path.iterdir():
            yield from _walk(entry)
    else:
        yield path


def _under(target: Path, path: Path) -> Path:
    return target / path.relative_to(path.anchor)
