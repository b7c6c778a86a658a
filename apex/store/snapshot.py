"""Data in a form that every supported server loads, whichever one wrote it: the commands that make the data again.

The snapshot in a run's folder is those commands, as the server writes them for an append-only file, and then a line
with the format and a checksum. The server forks to write them, so they are of one instant, and clients do not wait.
`copy_key` sends such commands straight to another server.
"""

import shutil
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from os import SEEK_END, fsync
from pathlib import Path
from typing import Any, BinaryIO

import hiredis

from apex.core.files import writing
from apex.errors import FormatError, StoreError, check_format
from apex.store.connection import Store
from apex.store.rdb import serving_rdb
from apex.store.server import LocalServer
from apex.store.topology import Command

FORMAT = 1

_TRAILER = b"#apex %04d %08x\r\n"
_TRAILER_BYTES = len(_TRAILER % (0, 0))
_PAGE_BYTES = 8 << 20
_ENTRIES_PER_PAGE = 64
_REPLY_TIMEOUT = 30.0
_STAGING = ".saving"
_SAVING_CONFIG = {"aof-use-rdb-preamble": "no", "appenddirname": _STAGING}
_DATA_COMMANDS = frozenset(b"SELECT SET HSET HMSET RPUSH SADD ZADD XADD XSETID XGROUP XCLAIM PEXPIREAT".split())
"""A folder may come from anyone, so a snapshot can do nothing but store data."""


class Snapshot:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "replay.aof"
        self.rdb = folder / "replay.rdb"  # The first release saved this instead. A save replaces it.

    def age(self) -> float | None:
        """Seconds since it was saved, or None if there is none."""
        saved = next((path for path in (self.path, self.rdb) if path.is_file()), None)
        return time.time() - saved.stat().st_mtime if saved else None

    @contextmanager
    def serve(self, lock: BinaryIO | None = None, config: Mapping[str, str] | None = None) -> Iterator[LocalServer]:
        """Start a private server with the snapshot's data, if any. To save it later, pass the folder's `lock`."""
        config = {**_SAVING_CONFIG, **(config or {})}
        with ExitStack() as stack:
            if self.rdb.is_file() and not self.path.is_file():
                yield stack.enter_context(serving_rdb(self.rdb, config, private=True, lock=lock))
                return
            config |= {"dir": str(self.path.parent), "dbfilename": ".none"}
            server = stack.enter_context(LocalServer(config, private=True, lock=lock))
            if self.path.is_file():
                self._load(server)
            yield server

    def save(self, server: LocalServer, *, is_last: bool = False) -> None:
        """Save the server's data. The earlier snapshot stays until this one is whole.

        With `is_last`, the server takes no more writes from now on.
        """
        self._clear_staging()
        try:
            with closing(Store(server.url, reply_timeout=_REPLY_TIMEOUT)) as store, writing(self.path):
                if is_last:
                    store.call("CLIENT", "PAUSE", 1 << 40, "WRITE")
                written = self._have_written(server, store)
                with written.open("r+b") as file:
                    file.write(_TRAILER % (FORMAT, _checksum(file, written.stat().st_size)))
                    file.flush()
                    fsync(file.fileno())
                written.replace(self.path)
        finally:
            self._clear_staging()
        if self.rdb.is_file():
            self.rdb.unlink()

    def _have_written(self, server: LocalServer, store: Store) -> Path:
        """Have the server write its data as commands, and return that file."""
        earlier = len(server.complaints())
        try:
            store.call("BGREWRITEAOF")
            while b"aof_rewrite_in_progress:1" in store.call("INFO", "persistence"):
                time.sleep(0.01)
        except StoreError:
            server.check_alive()
            if not server.complaints()[earlier:]:
                raise
        if written := next((self.path.parent / _STAGING).glob("*.base.aof"), None):
            return written
        raise OSError(" ".join(server.complaints()[earlier:][:1]))

    def _clear_staging(self) -> None:
        shutil.rmtree(self.path.parent / _STAGING, ignore_errors=True)
        for left in self.path.parent.glob("temp-rewriteaof-*.aof"):
            left.unlink(missing_ok=True)

    def _load(self, server: LocalServer) -> None:
        with self.path.open("rb") as file, closing(Store(server.url, reply_timeout=_REPLY_TIMEOUT)) as store:
            size = self._verify(file)
            reader = hiredis.Reader()
            for page in _pages(file, size):
                reader.feed(page)
                try:
                    commands = [part for command in iter(reader.gets, False) for part in _split(command)]
                except (hiredis.ProtocolError, ValueError) as error:
                    raise self._damaged(str(error)) from None
                if commands:
                    store.pipeline(commands)

    def _verify(self, file: BinaryIO) -> int:
        """Check the trailer's format and checksum. Returns the number of bytes before it."""
        size = file.seek(max(0, file.seek(0, SEEK_END) - _TRAILER_BYTES))
        trailer = file.read()
        mark, version, *_ = [*trailer.split(), b"", b""]
        if mark != b"#apex" or not version.isdigit():
            raise self._damaged("its end is missing")
        check_format(str(self.path), int(version), FORMAT)
        if trailer != _TRAILER % (int(version), _checksum(file, size)):
            raise self._damaged("its checksum is wrong")
        return size

    def _damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.path} is damaged ({cause}): restore it, or remove it to go on with an empty replay")


def _split(command: Any) -> list[Command]:
    """Check that a command stores data, and split it if it is large.

    A server writes 64 fields of a hash to a command. With large blocks, that is more than it accepts in one.
    """
    match command:
        case [b"HMSET", key, *fields] if sum(map(len, fields)) > _PAGE_BYTES:
            return [(b"HSET", key, *fields[at : at + 2]) for at in range(0, len(fields), 2)]
        case [bytes(name), *arguments] if name.upper() in _DATA_COMMANDS:
            return [(name, *arguments)]
    raise ValueError("it holds a command that does not store data")


def _pages(file: BinaryIO, size: int) -> Iterator[bytes]:
    file.seek(0)
    for start in range(0, size, _PAGE_BYTES):
        yield file.read(min(_PAGE_BYTES, size - start))


def _checksum(file: BinaryIO, size: int) -> int:
    crc = 0
    for page in _pages(file, size):
        crc = zlib.crc32(page, crc)
    return crc


def copy_key(source: Store, target: Store, key: str) -> None:
    """Copy a key to another server, whatever its kind and version, in bounded memory.

    It needs no right there beyond apex's smallest ACL. Nobody may write to the source meanwhile.
    """
    target.call("UNLINK", key)
    readers = {b"hash": _hash, b"string": _string, b"stream": _stream, b"zset": _sorted_set}
    # A list holds a client's messages, which the client sends again.
    if read := readers.get(source.call("TYPE", key)):
        for commands in read(source, key):
            target.pipeline(commands)


def _hash(source: Store, key: str) -> Iterator[list[Command]]:
    cursor = None
    while cursor != b"0":
        cursor, page = source.call("HSCAN", key, cursor or 0, "COUNT", _ENTRIES_PER_PAGE)
        if sum(map(len, page)) > _PAGE_BYTES:
            for at in range(0, len(page), 2):
                yield [("HSET", key, *page[at : at + 2])]
        elif page:
            yield [("HSET", key, *page)]  # So a small hash, such as a run's state, appears all at once.


def _string(source: Store, key: str) -> Iterator[list[Command]]:
    for start in range(0, source.call("STRLEN", key), _PAGE_BYTES):
        yield [("SETRANGE", key, start, source.call("GETRANGE", key, start, start + _PAGE_BYTES - 1))]


def _stream(source: Store, key: str) -> Iterator[list[Command]]:
    start = b"-"
    while entries := source.call("XRANGE", key, start, "+", "COUNT", _ENTRIES_PER_PAGE):
        yield [("XADD", key, entry_id, *fields) for entry_id, fields in entries]
        start = b"(" + entries[-1][0]


def _sorted_set(source: Store, key: str) -> Iterator[list[Command]]:
    flat = source.call("ZRANGE", key, 0, -1, "WITHSCORES")
    yield [("ZADD", key, score, member) for member, score in zip(flat[::2], flat[1::2], strict=True)]
