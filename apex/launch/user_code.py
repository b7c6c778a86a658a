"""Imports the user's code. Only a process's own command line and `--config` may lead here."""

import importlib
import sys
from collections.abc import Iterable
from pathlib import Path

from apex.store.errors import UsageError


def import_user_code(modules: Iterable[str]) -> None:
    """Each is a module's name, which is also looked for in the current folder, or the path of a .py file."""
    for module in modules:
        folder, name = (Path(module).parent, Path(module).stem) if module.endswith(".py") else (Path(), module)
        if str(folder.resolve()) not in sys.path:
            sys.path.append(str(folder.resolve()))
        try:
            importlib.import_module(name)
        except Exception as error:
            raise UsageError(f"cannot import {module!r}: {type(error).__name__}: {error}") from error
