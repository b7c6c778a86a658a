"""Typed settings, their defaults, and the pure function that resolves them for a run.

Nothing here builds an environment, reads a run or talks to a server: `apex.launch.planning` does that. This module
imports nothing heavy, so that `--help` can list the presets.
"""

from importlib import resources

PRESETS = resources.files(__name__) / "presets"


def preset_names() -> list[str]:
    return sorted(entry.name.removesuffix(".toml") for entry in PRESETS.iterdir() if entry.name.endswith(".toml"))
