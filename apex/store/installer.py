"""Installs a server from conda-forge, without root. It runs in a child, so that its threads stay out of the caller."""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from apex.core.files import try_lock
from apex.core.host import start_module
from apex.errors import StoreError

log = logging.getLogger(__name__)

FORBID, CHANNEL = "APEX_NO_INSTALL", "APEX_CONDA_CHANNEL"
_SECONDS = 300


def install(package: str, folder: Path) -> None:
    """Afterwards `folder` holds the package and its libraries. It appears whole or not at all, and only once."""
    if os.environ.get(FORBID, "0") not in ("", "0"):
        raise StoreError(f"{FORBID} forbids installing one")
    channel = os.environ.get(CHANNEL) or "conda-forge"
    try:
        while not (lock := try_lock(folder.with_name(f".{folder.name}.lock"))):
            time.sleep(0.1)
    except OSError as error:
        raise StoreError(f"installing one failed ({error})") from None
    with lock:
        if folder.exists():
            return
        source = channel if "@" not in channel else CHANNEL
        log.warning("installing %s from %s into %s, once. %s=1 forbids this", package, source, folder, FORBID)
        # The child shares the lock, so if only this process is killed, the next one waits for it.
        options = {"pass_fds": [lock.fileno()], "stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with start_module(__name__, package, folder, **options) as child:
            said = child.communicate()[1].decode(errors="replace").strip().splitlines()
    if not folder.exists():
        raise StoreError(f"installing one from {source} failed ({said[-1] if said else 'it was killed'})")


async def _install(package: str, folder: Path) -> None:
    import rattler

    work = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(work, ignore_errors=True)
    try:
        records = await rattler.solve(
            [os.environ.get(CHANNEL) or "conda-forge"],
            [package],
            gateway=rattler.Gateway(cache_dir=work / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records, work / "prefix", work / "packages", show_progress=False, alternative_target_prefix=folder
        )
        (work / "prefix").rename(folder)
    finally:
        shutil.rmtree(work, ignore_errors=True)


if __name__ == "__main__":
    try:
        asyncio.run(asyncio.wait_for(_install(sys.argv[1], Path(sys.argv[2])), _SECONDS))
    except Exception as error:  # Rattler's errors share no base.
        sys.exit(" ".join(str(error).split())[:300] or f"no answer within {_SECONDS} s")
