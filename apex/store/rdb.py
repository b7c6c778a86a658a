"""Snapshots in a server's own format. Only that kind of server reads one, in the same version or a later one."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from apex.errors import FormatError, StoreError
from apex.store.programs import find_server, further_servers, installed_servers
from apex.store.server import LocalServer, loading_config

_FOREIGN = re.compile("Can't handle RDB format version|Wrong signature")
_DAMAGED = re.compile("Short read|Wrong RDB checksum|RDB CRC error|Unexpected EOF|Internal error in RDB")


@contextmanager
def serving_rdb(
    path: Path, config: Mapping[str, str], *, private: bool = False, lock: BinaryIO | None = None
) -> Iterator[LocalServer]:
    """The first installed server that can load `path`, if there is such a file."""
    find_server()
    for program in installed_servers():
        server = LocalServer(loading_config(path) | dict(config), program=program, private=private, lock=lock)
        with closing(server):
            if _has_loaded(server, path):
                yield server
                return
    kind, version = _writer(path)
    install = ["micromamba", "create", "--prefix", str(further_servers() / f"{kind}-{version}")]
    install += ["--channel", "conda-forge", f"{kind}-server>={version}"]
    raise StoreError(
        f"{path} was saved by {kind.title()} {version}, and no server here can read it: "
        f"put one that can on PATH, or get one with `{shlex.join(install)}`"
    )


def _has_loaded(server: LocalServer, path: Path) -> bool:
    try:
        server.wait_until_ready()
    except StoreError:
        complaints = " ".join(server.complaints())
        if _DAMAGED.search(complaints):
            raise _damaged(path) from None
        if not _FOREIGN.search(complaints):
            raise
        return False
    return True


def _writer(path: Path) -> tuple[str, str]:
    """The first entry after the signature is the version of the server that wrote the file."""
    with path.open("rb") as file:
        entry = re.match(rb"(?:REDIS|VALKEY)\d+\xfa.(redis|valkey)-ver.(\d+\.\d+)", file.read(64), re.DOTALL)
    if not entry:
        raise _damaged(path)
    return entry[1].decode(), entry[2].decode()


def _damaged(path: Path) -> FormatError:
    return FormatError(f"{path} is damaged: restore it, or remove it to go on with an empty replay")
