"""Finds the Redis and Valkey servers that are installed here. If there is none, installs one, without root."""

import asyncio
import logging
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from apex.core.files import try_lock
from apex.core.host import cache_folder
from apex.core.process import Parent, Subprocess
from apex.errors import ApexError, StoreError

log = logging.getLogger(__name__)

_FORBID = "APEX_NO_INSTALL"
_CHANNEL = "APEX_CONDA_CHANNEL"
_SECONDS = 300


def installed_servers() -> Iterator[str]:
    """Yield those of version 7 or later: on PATH, in the virtual environment, in the cache, and in its `servers`."""
    folders = [*map(Path, os.get_exec_path()), Path(sys.prefix, "bin")]
    for parent in (cache_folder(), Path(sys.prefix)):
        folders += sorted(parent.glob("servers/*/bin"), reverse=True)
    found = (shutil.which(name, path=folder) for folder in folders for name in ("redis-server", "valkey-server"))
    return filter(_is_recent, {os.path.realpath(program): program for program in found if program}.values())


def find_server() -> str:
    """Return the path of a server, which is installed first if there is none."""
    if program := next(installed_servers(), None):
        return program
    try:
        return fetch_server("redis", "7")
    except StoreError as error:
        raise StoreError(
            f"found no redis-server or valkey-server of version 7 or later, and {error}: run `{_install_command()}`"
        ) from None


def fetch_server(kind: str, version: str) -> str:
    """Return the path of the newest "redis" or "valkey" that has at least this version, from the user's cache."""
    folder = cache_folder().absolute() / "servers" / f"{kind}-{version}-or-later"
    install(f"{kind}-server>={version}", folder)
    program = str(folder / "bin" / f"{kind}-server")
    if not (shutil.which(program) and _is_recent(program)):
        raise StoreError(f"the one in {folder} does not run, so that folder should be removed")
    return program


def install(package: str, folder: Path) -> None:
    """Put a conda-forge package and its libraries into `folder`, which appears whole or not at all, and only once."""
    if os.environ.get(_FORBID, "0") not in ("", "0"):
        raise StoreError(f"{_FORBID} forbids installing one")
    channel = os.environ.get(_CHANNEL) or "conda-forge"
    try:
        while not (lock := try_lock(folder.with_name(f".{folder.name}.lock"))):
            time.sleep(0.1)
    except OSError as error:
        raise StoreError(f"installing one failed ({error})") from None
    with lock:
        if folder.exists():
            return
        source = channel if "@" not in channel else _CHANNEL
        log.warning("installing %s from %s into %s, once. %s=1 forbids this", package, source, folder, _FORBID)
        # A child keeps the installer's threads out of this process. It shares the lock, so the next one waits for it.
        with Subprocess(
            _install, channel, package, folder, group="parent", pass_fds=[lock.fileno()], stderr=subprocess.DEVNULL
        ) as child:
            try:
                child.result()
            except ApexError as error:
                raise StoreError(f"installing one from {source} failed ({error})") from None


def _install(_: Parent, channel: str, package: str, folder: Path) -> None:
    work = folder.with_name(f".{folder.name}.partial")

    async def download() -> None:
        import rattler

        gateway = rattler.Gateway(cache_dir=work / "index")
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve([channel], [package], gateway=gateway, virtual_packages=machine)
        await rattler.install(
            records, work / "prefix", work / "packages", show_progress=False, alternative_target_prefix=folder
        )

    shutil.rmtree(work, ignore_errors=True)
    try:
        asyncio.run(asyncio.wait_for(download(), _SECONDS))
        (work / "prefix").rename(folder)
    except Exception as error:  # Rattler's errors share no base.
        raise StoreError(" ".join(str(error).split())[:300] or f"no answer within {_SECONDS} s") from None
    finally:
        shutil.rmtree(work, ignore_errors=True)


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
