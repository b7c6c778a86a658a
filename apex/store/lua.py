"""Lua scripts, loaded from the `lua` folder of the package that owns them."""

import hashlib
from importlib import resources


class Script:
    """One atomic operation. `prelude` names a file of shared definitions, put after the `#!lua` line."""

    def __init__(self, package: str, name: str, *, prelude: str | None = None) -> None:
        folder = resources.files(package) / "lua"
        header, _, body = (folder / f"{name}.lua").read_text().partition("\n")
        shared = (folder / f"{prelude}.lua").read_text() if prelude else ""
        self.source = "\n".join([header, shared, body])
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()
