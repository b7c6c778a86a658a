"""Finding the Redis and Valkey servers that are installed here."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from apex.errors import StoreError


def further_servers() -> Path:
    """Each folder in here may hold a server in its `bin`, for snapshots that the usual one cannot read."""
    return Path(sys.prefix, "servers")


def installed_servers() -> Iterator[str]:
    """Those of version 7 or later: on PATH, then in the virtual environment, then the further ones."""
    folders = [
        *map(Path, os.get_exec_path()),
        Path(sys.prefix, "bin"),
        *sorted(further_servers().glob("*/bin"), reverse=True),
    ]
    found = (shutil.which(name, path=folder) for folder in folders for name in ("redis-server", "valkey-server"))
    return filter(_is_recent, {os.path.realpath(program): program for program in found if program}.values())


def find_server() -> str:
    if program := next(installed_servers(), None):
        return program
    raise StoreError(f"found no redis-server or valkey-server of version 7 or later: run `{_install_command()}`")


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
