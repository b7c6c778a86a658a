"""Finding the Redis and Valkey servers that are installed here, and getting one if there is none."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from apex.core.host import cache_folder
from apex.errors import StoreError
from apex.store.installer import install


def installed_servers() -> Iterator[str]:
    """Those of version 7 or later: on PATH, in the virtual environment, in the cache, and in its `servers`."""
    folders = [*map(Path, os.get_exec_path()), Path(sys.prefix, "bin")]
    for parent in (cache_folder(), Path(sys.prefix)):
        folders += sorted(parent.glob("servers/*/bin"), reverse=True)
    found = (shutil.which(name, path=folder) for folder in folders for name in ("redis-server", "valkey-server"))
    return filter(_is_recent, {os.path.realpath(program): program for program in found if program}.values())


def find_server() -> str:
    if program := next(installed_servers(), None):
        return program
    try:
        return fetch_server("redis", "7")
    except StoreError as error:
        raise StoreError(
            f"found no redis-server or valkey-server of version 7 or later, and {error}: run `{_install_command()}`"
        ) from None


def fetch_server(kind: str, version: str) -> str:
    """The newest "redis" or "valkey" that has at least this version. It is kept in the user's cache."""
    folder = cache_folder().absolute() / "servers" / f"{kind}-{version}-or-later"
    install(f"{kind}-server>={version}", folder)
    if not (shutil.which(program := str(folder / "bin" / f"{kind}-server")) and _is_recent(program)):
        raise StoreError(f"the one in {folder} does not run, so that folder should be removed")
    return program


def _is_recent(program: str) -> bool:
    banner = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
    version = re.search(r"v=(\d+)", banner)
    return version is not None and int(version[1]) >= 7


def _install_command() -> str:
    for conda in ("micromamba", "conda"):
        if shutil.which(conda):
            return f"{conda} install -c conda-forge redis-server"
    if shutil.which("brew") or sys.platform == "darwin":
        return "brew install redis"
    return "sudo dnf install valkey" if shutil.which("dnf") else "sudo apt-get install redis-server"
