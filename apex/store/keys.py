"""The one place that builds key names."""

import re

from apex.errors import UsageError

ROOT = "apex:"
MAX_NAME_LENGTH = 200
REPLAY_PATTERN = f"{ROOT}*:replay"
"""Matches the one key that every run and every bare replay has."""

_NAME = rf"[A-Za-z0-9_.-]{{1,{MAX_NAME_LENGTH}}}"


def check_name(name: str) -> str:
    """A name holds no colon, so no run's prefix can lie inside another's."""
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise UsageError(f"{name!r} is not a valid name: use 1 to {MAX_NAME_LENGTH} letters, digits, '_', '.' or '-'")
    return name


def prefix(name: str) -> str:
    return f"{ROOT}{check_name(name)}:"


def key(name: str, part: str, tag: str | None = None) -> str:
    """Keys that one script touches share a hash tag: a shard's own, or else the name."""
    return f"{prefix(name)}{{{tag or name}}}:{part}"


def name_in(replay_key: bytes) -> str | None:
    """None for another application's key that happens to match `REPLAY_PATTERN`."""
    match = re.fullmatch(rf"{ROOT}({_NAME}):{{\1}}:replay", replay_key.decode(errors="replace"))
    return match[1] if match else None
