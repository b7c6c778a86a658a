"""Keeps the arguments of a run's environment out of what other people get to see.

Any of `env.kwargs`, and any argument of a user's wrapper, may be a secret. Neither its name nor its type tells.
"""

import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from apex.errors import UsageError
from apex.run.manifest import RunManifest

WITHHELD = "$withheld"
"""Stands in a checkpoint for the value of such an argument."""

_SHORTEST_SECRET = 6  # Characters. A shorter value, such as 1 or "left", turns up in a message by chance.
_GYMNASIUMS_LIST = re.compile(r" with kwargs \(\{.*\}\)", re.DOTALL)

Arguments = Mapping[str, Any]


def withhold(manifest: RunManifest, is_built_in: Callable[[dict[str, Any]], bool]) -> RunManifest:
    """Replace the values of the environment's arguments by `WITHHELD`. Built-in wrappers take no secret."""
    env = manifest.settings["env"]
    wrappers = [
        wrapper if is_built_in(wrapper) else dict.fromkeys(wrapper, WITHHELD) | {"name": wrapper["name"]}
        for wrapper in env["wrappers"]
    ]
    kwargs = dict.fromkeys(env["kwargs"], WITHHELD)
    return _with_env(manifest, env | {"kwargs": kwargs, "wrappers": wrappers})


def restore(manifest: RunManifest, checkpoint: Path) -> RunManifest:
    """Put the withheld values back, if the checkpoint lies in a run's folder whose config.toml this user may read."""
    env = manifest.settings["env"]
    lacking = []
    if _withheld_names(env["kwargs"], []):
        lacking.append("kwargs")
    if _withheld_names({}, env["wrappers"]):
        lacking.append("wrappers")
    if not lacking:
        return manifest
    try:
        saved = tomllib.loads((checkpoint.parent.parent / "config.toml").read_text(encoding="utf-8-sig"))["env"]
        if saved["id"] != env["id"]:
            return manifest
        return _with_env(manifest, env | {option: saved[option] for option in lacking})
    except (OSError, ValueError, KeyError, TypeError):
        return manifest  # A policy needs none of them. `refuse_withheld` stops whoever does.


def refuse_withheld(kwargs: Arguments, wrappers: Sequence[Arguments]) -> None:
    """Raise unless the environment can be built as it was trained."""
    if names := _withheld_names(kwargs, wrappers):
        raise UsageError(
            f"a checkpoint does not hold {', '.join(names)}, since that may be a secret: "
            "use it inside its run's folder, with a config.toml that you may read"
        )


def redact(message: str, kwargs: Arguments, wrappers: Sequence[Arguments]) -> str:
    """Replace each argument's value in an environment's error message by the argument's name."""
    names = {
        spelling: f"<{name}>"
        for name, argument in _named(kwargs, wrappers)
        for value in _leaves(argument)
        for spelling in (str(value), repr(value).strip("'\""))
        if len(spelling) >= _SHORTEST_SECRET
    }
    message = _GYMNASIUMS_LIST.sub("", message)
    if not names:
        return message
    longest_first = sorted(names, key=len, reverse=True)
    return re.sub("|".join(map(re.escape, longest_first)), lambda found: names[found[0]], message)


def _withheld_names(kwargs: Arguments, wrappers: Sequence[Arguments]) -> list[str]:
    return [name for name, value in _named(kwargs, wrappers) if isinstance(value, str) and value == WITHHELD]


def _named(kwargs: Arguments, wrappers: Sequence[Arguments]) -> Iterator[tuple[str, Any]]:
    for key, value in kwargs.items():
        yield f"env.kwargs.{key}", value
    for wrapper in wrappers:
        for key, value in wrapper.items():
            if key != "name":
                yield f"{wrapper.get('name')}.{key}", value


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(inner)
    else:
        yield value


def _with_env(manifest: RunManifest, env: dict[str, Any]) -> RunManifest:
    return replace(manifest, settings=manifest.settings | {"env": env})
