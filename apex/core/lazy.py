"""Lets a package offer names whose modules are imported only on first use."""

import importlib
import random
from collections.abc import Callable
from typing import Any


def lazy_names(package: str, **modules: str) -> Callable[[str], Any]:
    """Returns the package's `__getattr__`."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        state = random.getstate()  # Some libraries draw numbers as they are imported, and the caller may have seeded.
        try:
            return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)
        finally:
            random.setstate(state)

    return find
