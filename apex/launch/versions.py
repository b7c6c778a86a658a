"""The versions that must be the same on every host of a run."""

import hashlib
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

_LIBRARIES = ("torch", "numpy", "gymnasium", "cloudpickle")


@cache
def versions() -> dict[str, str]:
    """Return those of this host. apex counts by its source, and the others by their first two numbers."""
    found = {"Python": f"{sys.version_info.major}.{sys.version_info.minor}", "apex": f"with source {_digest()}"}
    for library in _LIBRARIES:
        try:
            found[library] = ".".join(metadata.version(library).split(".")[:2])
        except metadata.PackageNotFoundError:
            found[library] = "none"
    return found


def mismatch(theirs: dict[str, str], wanted: dict[str, str]) -> str:
    """Say how a host's versions differ from those `wanted`. The text is empty if they agree."""
    names = [name for name in wanted if theirs.get(name) != wanted[name]]
    if not names:
        return ""
    has = ", ".join(f"{name} {theirs.get(name, 'none')}" for name in names)
    needs = ", ".join(f"{name} {wanted[name]}" for name in names)
    return f"it has {has}, but the run was started with {needs}: install the same there"


def _digest() -> str:
    """Tell apart two commits that carry one version number."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*")):
        if path.suffix in (".py", ".lua", ".toml") and not path.name.startswith("."):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:8]
