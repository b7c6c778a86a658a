"""Imports that wait until they are needed: a package's public names, and the libraries of the extras."""

import importlib
import random
import shlex
from collections.abc import Callable
from importlib import metadata
from types import ModuleType
from typing import Any

from apex.errors import UsageError


def lazy_names(package: str, **modules: str) -> Callable[[str], Any]:
    """Return a `__getattr__` for the package, which imports each name from its module on first use."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        state = random.getstate()  # Some libraries draw numbers as they are imported, and the caller may have seeded.
        try:
            return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
        finally:
            random.setstate(state)

    return find


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only an extra installs, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(f"{error}: {install_hint(extra)}") from None


def install_hint(extra: str) -> str:
    """Say how to install an extra. That is by its libraries' names, since apex may have come from a clone or a URL."""
    needed = (
        each.partition(";")[0] for each in metadata.requires("apex-replay") or () if f"extra == '{extra}'" in each
    )
    return f"the extra {extra!r} has it, so run `{shlex.join(['pip', 'install', *map(str.strip, needed)])}`"
