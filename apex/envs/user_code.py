"""Imports the user's code. Only a process's own command line and `--config` may lead here."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from apex.envs.boundary import Generators, boundary
from apex.envs.failing import FAILURES
from apex.errors import UsageError
from apex.files import absolute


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
            raise UsageError(f"cannot import {module!r}: {type(error).__name__}: {error}") from error
        if file and (found is None or Path(found).resolve() != file):
            raise UsageError(f"cannot import {module!r}: another module is named {name!r}, so rename the file")
