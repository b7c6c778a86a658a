"""Lua scripts, loaded from the `lua` folder of the package that owns them."""

import hashlib
from collections.abc import Sequence
from importlib import resources

from apex.store.node import Argument, Command


class Script:
    """One atomic operation. `prelude` names a file of shared definitions, put after the `#!lua` line."""

    def __init__(self, package: str, name: str, *, prelude: str | None = None) -> None:
        folder = resources.files(package) / "lua"
        header, _, body = (folder / f"{name}.lua").read_text().partition("\n")
        shared = (folder / f"{prelude}.lua").read_text() if prelude else ""
        self.source = "\n".join([header, shared, body])
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()

    def command(self, keys: Sequence[str], *arguments: Argument) -> Command:
        call = _Call(("EVALSHA", self.sha, len(keys), *keys, *arguments))
        call.source = self.source
        return call


class _Call(tuple[Argument, ...]):
    source: str


def with_source(command: Command) -> Command:
    """The same command, for a server that does not know its script yet."""
    return ("EVAL", command.source, *command[2:]) if isinstance(command, _Call) else command
