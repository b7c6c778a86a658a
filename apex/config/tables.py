"""Names such as env.kwargs.camera.width, which set one entry of a table and leave the others."""

import json
import re
from contextlib import suppress
from typing import Any

from apex.config.limits import brief
from apex.errors import UsageError

TABLES = ("env.kwargs.", "network.options.")

_KEY = r""""(?:[^"\\]|\\.)*"|'[^']*'|[^."'][^.]*"""


def quoted(key: str) -> str:
    """As one part of a name."""
    return key if re.fullmatch(r"[\w-]+", key) else json.dumps(key, ensure_ascii=False)


def with_entry(table: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    entry = name.split(".", 2)[2]
    # A key that is there keeps its dots, so the command that began a run with such a key also resumes it.
    return _with_path(table, [entry] if entry in table else _keys(entry, name), value, name)


def _keys(entry: str, name: str) -> list[str]:
    keys = re.findall(_KEY, entry)
    if keys and ".".join(keys) == entry:
        with suppress(json.JSONDecodeError):
            return [json.loads(key) if key[0] == '"' else key[1:-1] if key[0] == "'" else key for key in keys]
    raise UsageError(f'{brief(name)} is not a valid name: put one dot between keys, and quote one with dots, as "a.b"')


def _with_path(table: dict[str, Any], keys: list[str], value: Any, name: str) -> dict[str, Any]:
    key, *rest = keys
    if not rest:
        return table | {key: value}
    if not isinstance(inner := table.get(key, {}), dict):
        raise UsageError(f"cannot set {name}, since {key} = {brief(inner)} is not a table: set {key} as a whole")
    return table | {key: _with_path(inner, rest, value, name)}
