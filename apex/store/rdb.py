"""Snapshots in a server's own format. Only that kind of server reads one, in the same version or a later one."""

import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from apex.errors import FormatError, StoreError
from apex.store.programs import fetch_server, find_server, installed_servers
from apex.store.server import LocalServer, loading_config

_FOREIGN = re.compile("Can't handle RDB format version|Wrong signature")
_DAMAGED = re.compile("Short read|Wrong RDB checksum|RDB CRC error|Unexpected EOF|Internal error in RDB")


@contextmanager
def serving_rdb(
    path: Path, config: Mapping[str, str], *, private: bool = False, lock: BinaryIO | None = None
) -> Iterator[LocalServer]:
    """The first server that can load `path`, if there is such a file."""
    for program in _candidates(path):
        server = LocalServer(loading_config(path) | dict(config), program=program, private=private, lock=lock)
        with closing(server):
            if _has_loaded(server, path):
                yield server
                return
    raise _damaged(path)


def _candidates(path: Path) -> Iterator[str]:
    """Those that are here, and then a new one of the kind that saved the file."""
    find_server()
    yield from installed_servers()
    kind, version = _writer(path)
    try:
        yield fetch_server(kind, version)
    except StoreError as error:
        raise StoreError(
            f"{path} was saved by {kind.title()} {version}, no server here can read it, and {error}: "
            f"put a {kind}-server of at least that version on PATH"
        ) from None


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
