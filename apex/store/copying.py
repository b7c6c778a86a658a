"""Copies keys from one server to another, whatever their kinds and versions, in bounded memory."""

from collections.abc import Iterator

from apex.store.connection import Store
from apex.store.node import Command

_ENTRIES_PER_PAGE = 64
_PAGE_BYTES = 8 << 20


def copy_key(source: Store, target: Store, key: str) -> None:
    """Replace the target's key. It needs no right there beyond apex's smallest ACL. Nobody may write to the source."""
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
