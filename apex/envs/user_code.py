"""Imports the user's code. Only a process's own command line and `--config` may lead here."""

import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from apex.core.files import absolute
from apex.envs.boundary import Generators, boundary
from apex.envs.failing import FAILURES
from apex.errors import UsageError

_imported: list[list[str]] = []


@contextmanager
def remembering_imports() -> Iterator[None]:
    _imported.append([])
    try:
        yield
    finally:
        _imported.pop()


def imported_so_far() -> list[str]:
    """Within `remembering_imports`: what a worker must import to know the same names as this process."""
    return list(dict.fromkeys(_imported[-1])) if _imported else []


def import_user_code(modules: Iterable[str], *, seed: int | None = None) -> None:
    """Each is a .py file, or a module's name. That is also looked for here, or in a folder put before it.

    With a `seed`, what they draw from the global generators is the same each time.
    """
    generators = Generators(seed)
    for module in modules:
        file = absolute(module).resolve() if module.endswith(".py") else None
        if file and not file.is_file():
            raise UsageError(f"cannot import {module!r}: there is no such file")
        folder, name = (
            (file.parent, file.stem) if file else (absolute(Path(module).parent).resolve(), Path(module).name)
        )
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        try:
            with boundary.crossed(generators):
                found = getattr(importlib.import_module(name), "__file__", None)
        except FAILURES as error:
            kind = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
            raise UsageError(f"cannot import {module!r}: {kind}{error}") from error
        if file and (found is None or Path(found).resolve() != file):
            raise UsageError(f"cannot import {module!r}: another module is named {name!r}, so rename the file")
        if _imported:
            _imported[-1].append(module)
