"""Commands to a run's environments, as a curriculum gives them. They are plain data.

A callback appends them to a file in the run's folder. The learner passes that on through Redis, and each environment
carries out all of them in order, also one that is built later.
"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from apex.errors import FormatError, UsageError, check_format

FORMAT = 1
MAX_COMMANDS = 10_000
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Command:
    """Sets the attribute `name` to the one argument, or calls the method `name`."""

    kind: Literal["set", "call"]
    name: str
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)

    def to_line(self) -> bytes:
        try:
            _check_keys([self.args, self.kwargs])
            return json.dumps({"format": FORMAT, **asdict(self)}, default=_plain).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise UsageError(f"{self.name} can be given only numbers, texts, lists and dicts: {error}") from None


def _check_keys(value: Any) -> None:
    """JSON would turn a key that is a number into a text."""
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise TypeError("a dict's keys must be texts")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            _check_keys(inner)


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is none of those")
    return value.tolist()


def parse_commands(content: bytes, what: str) -> list[Command]:
    """Read a command from each line. A last line without an end is still being written."""
    commands = []
    for number, line in enumerate(content.split(b"\n")[:-1], 1):
        if not line.strip():
            continue
        try:
            stored = json.loads(line)
            check_format(what, stored["format"], FORMAT)
            commands.append(Command(stored["kind"], str(stored["name"]), list(stored["args"]), dict(stored["kwargs"])))
        except (ValueError, KeyError, TypeError):
            raise FormatError(f"{what}, line {number}, is damaged: restore that line, or delete it") from None
    return commands


def steering_state(commands: Sequence[Command]) -> dict[str, int | str]:
    """The fields of a run's state that hold its commands."""
    return {"steered": len(commands), "steering": b"".join(command.to_line() for command in commands).decode()}


def refuse_unless_allowed(name: str, allowed: Sequence[str]) -> None:
    if name not in allowed:
        raise UsageError(f"the run steers {name!r} of its environments: allow that with --steer {name}, or `steer`")


class SteeringFile:
    """A folder's commands. It is only appended to, since over NFS a new file may take a minute to show elsewhere."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0
        self._commands: list[Command] = []

    def read(self) -> list[Command]:
        if self._path.exists() and self._path.stat().st_size != self._size:
            content = self._path.read_bytes()
            self._commands = parse_commands(content, str(self._path))
            self._size = content.rfind(b"\n") + 1
        return self._commands

    def append(self, command: Command) -> None:
        """Add a command, unless it is the attribute's setting that came last already."""
        line = command.to_line()
        commands = self.read()
        since_call = []
        for earlier in reversed(commands):
            if earlier.kind == "call":
                break
            since_call.append(earlier)
        if next((earlier.to_line() for earlier in since_call if earlier.name == command.name), None) == line:
            return
        if len(commands) >= MAX_COMMANDS or self._size + len(line) > MAX_BYTES:
            raise UsageError(f"a run takes {MAX_COMMANDS:,} commands of {MAX_BYTES >> 20} MiB in all: send fewer")
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.truncate(self._size)  # A crash may have left half a line.
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
