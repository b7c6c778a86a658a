"""Decompresses many blocks in one call, into memory that is used again.

Each call lets go of the interpreter's lock, and threads that pass the lock around once per block are slower than
one thread alone. An LZ4 block ends in a sequence of literals that lacks its match. Giving it one lets the next
block follow, so that all of them become one LZ4 block, with a few bytes of filling between their bodies.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

import cramjam
import numpy as np

from apex.replay.blocks import CRC_BYTES, LZ4, Layout
from apex.replay.buffers import Buffers
from apex.replay.fields import Array

_SHORTEST_MATCH, _SHORTEST_LONG_MATCH = 4, 19
_REPEAT_LAST_BYTE = b"\x01\x00"  # A match's offset.
_WORTH_ALIGNING = 1024
_MEGABYTE = 1 << 20


def unpack(
    layout: Layout, blocks: Sequence[bytes], headers: Array, sizes: Array, scratch: Buffers
) -> tuple[bytes | Array, Array]:
    """The bodies of checked blocks in one buffer, and where each begins."""
    head, codecs = layout.header.itemsize, headers["codec"]
    lengths = np.fromiter(map(len, blocks), np.int64, len(blocks))
    is_sound = ((codecs == LZ4) | ((codecs == 0) & (lengths == head + sizes + CRC_BYTES))).all()
    if is_sound and not codecs.any():
        return b"".join(blocks), lengths.cumsum() - lengths + head
    if is_sound:
        gaps = _gaps(layout, headers, sizes)
        parts: list[bytes] = []
        for block, gap in zip(blocks, gaps.tolist(), strict=True):
            body = block[head:-CRC_BYTES]
            parts += _filling(gap), body if block[1] == LZ4 else _as_literals(body)
        ends = (gaps + sizes).cumsum()
        first, end = int(gaps[0]), int(ends[-1])
        data = scratch.take(end + -end % _MEGABYTE)[:end]
        with suppress(cramjam.DecompressionError):
            if cramjam.lz4.decompress_block_into(b"".join(parts[1:]), data[first:].data, end - first) == end - first:
                return data, ends - sizes
    # One at a time, which names what is wrong.
    return b"".join(map(layout.body, blocks, sizes.tolist())), sizes.cumsum() - sizes


def _gaps(layout: Layout, headers: Array, sizes: Array) -> Array:
    """Room before each body, so that its widest pool begins on a multiple of a row, and can be indexed as rows."""
    widths = [field.row_bytes for field in layout.pools.values()]
    if (widest := max(widths, default=0)) < _WORTH_ALIGNING:
        return np.full(len(sizes), _SHORTEST_MATCH)
    before, least = layout.pool_starts(headers)[:, widths.index(widest)], _SHORTEST_MATCH + _SHORTEST_LONG_MATCH
    between = np.concatenate([before[:1], (sizes - before)[:-1] + before[1:]])
    gaps: Array = least + -(between + least) % widest
    return gaps


@lru_cache(256)
def _filling(gap: int) -> bytes:
    """Completes a block's last sequence, and makes it yield `gap` bytes more."""
    if gap == _SHORTEST_MATCH:
        return _REPEAT_LAST_BYTE
    return _REPEAT_LAST_BYTE + b"\x0f" + _REPEAT_LAST_BYTE + _length(gap - _SHORTEST_MATCH - _SHORTEST_LONG_MATCH)


def _as_literals(body: bytes) -> bytes:
    return (bytes([len(body) << 4]) if len(body) < 15 else b"\xf0" + _length(len(body) - 15)) + body


def _length(rest: int) -> bytes:
    return b"\xff" * (rest // 255) + bytes([rest % 255])
